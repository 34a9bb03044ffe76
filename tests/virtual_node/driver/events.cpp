#include <set>

#include "capture.h"
#include "faults.h"

struct CUevent_st {
    CUcontext context;
    bool timed;
    const char *counted;
    Marker marker;                   // of the last record outside a capture
    std::shared_ptr<uint64_t> time;  // written when that is reached
    CapturePoint point;              // set instead, if the last record was captured
};

namespace {

auto &events = immortal<std::set<CUevent>>();

CUevent known_event(CUevent event) {
    require(events.count(event), CUDA_ERROR_INVALID_HANDLE, "no such event");
    return event;
}

Marker marker_for_host(CUevent event) {
    if (auto capture = known_event(event)->point.capture) {
        capture->invalid = true;
        throw Refusal{CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture"};
    }
    refuse_during_capture();
    check_health(event->context);
    return event->marker;
}

}  // namespace

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    return entry(__func__, Needs::context, [&] {
        *event = new CUevent_st{
            current_context(), !(flags & CU_EVENT_DISABLE_TIMING), count_created("events"), {}, {}, {}};
        events.insert(*event);
    });
}

CUresult cuEventDestroy(CUevent event) {
    return entry(__func__, Needs::init, [&] {
        count_destroyed(known_event(event)->counted);
        events.erase(event);
        delete event;
    });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    return entry(__func__, Needs::context, [&] {
        CUstream stream = resolve(handle);
        require(known_event(event)->context == stream->context, CUDA_ERROR_INVALID_HANDLE,
                "the event and the stream belong to different contexts");
        event->point = stream->capture ? capture_point(stream) : CapturePoint{};
        if (stream->capture || faults_of(stream->context->index).skip_launches) return;
        auto time = event->time = std::make_shared<uint64_t>();
        event->marker = enqueue(stream, {[time] { *time = now_ns(); }, {}, false});
    });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    return entry(__func__, Needs::context, [&] {
        CUstream stream = resolve(handle);
        require(!flags, CUDA_ERROR_NOT_SUPPORTED, "external event nodes are not implemented");
        if (known_event(event)->point.capture) return capture_wait(stream, event->point);
        if (stream->capture && event->marker.stream) {
            stream->capture->invalid = true;
            throw Refusal{CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "the event was recorded outside the capture"};
        }
        if (!event->marker.reached()) enqueue(stream, {{}, {event->marker}, false});
    });
}

CUresult cuEventQuery(CUevent event) {
    bool reached = false;
    CUresult result = entry(__func__, Needs::init, [&] { reached = marker_for_host(event).reached(); });
    return result || reached ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    return entry(__func__, Needs::init, [&] { wait_for(marker_for_host(event)); });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return entry(__func__, Needs::init, [&] {
        for (CUevent event : {start, end}) {
            require(marker_for_host(event).reached(), CUDA_ERROR_NOT_READY, "");
            require(event->timed && event->time, CUDA_ERROR_INVALID_HANDLE,
                    "the event is untimed or was never recorded");
        }
        *milliseconds = int64_t(*end->time - *start->time) * 1e-6;
    });
}
