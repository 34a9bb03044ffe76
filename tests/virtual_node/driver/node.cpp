// Initialisation, the devices that this process sees, and each thread's stack of contexts.
#include "node.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "devices.h"
#include "faults.h"

std::mutex &driver_mutex = immortal<std::mutex>();
thread_local bool inside_runtime;

namespace {

CUctx_st all_devices[MAX_DEVICES];
auto &visible_devices = immortal<std::vector<CUcontext>>();
bool initialised, forked;
thread_local CUcontext context_stack[64];
thread_local int context_depth;

int index_named(const std::string &name, int count) {
    for (int index = 0; index < count; index++)
        if (name == std::to_string(index) || (name.size() > 4 && uuid_text(index).rfind(name, 0) == 0))
            return index;
    return -1;
}

void initialise() {
    if (initialised) return;
    int count = std::min(setting("VIRTUAL_NODE_GPUS", 1), MAX_DEVICES);
    std::vector<int> indices;
    if (const char *mask = getenv("CUDA_VISIBLE_DEVICES")) {
        std::istringstream names(mask);
        // The list ends at the first entry that names no device.
        for (std::string name; getline(names, name, ',') && index_named(name, count) >= 0;) {
            int index = index_named(name, count);
            require(!std::count(indices.begin(), indices.end(), index), CUDA_ERROR_INVALID_DEVICE,
                    "CUDA_VISIBLE_DEVICES names a device twice");
            indices.push_back(index);
        }
    } else {
        for (int index = 0; index < count; index++) indices.push_back(index);
    }
    require(!indices.empty(), CUDA_ERROR_NO_DEVICE, "");
    for (int index : indices) {
        all_devices[index].index = index;
        all_devices[index].ordinal = visible_devices.size();
        visible_devices.push_back(&all_devices[index]);
    }
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    initialised = true;
}

void check_context(CUcontext context) {
    bool known = std::count(visible_devices.begin(), visible_devices.end(), context);
    require(known, CUDA_ERROR_INVALID_CONTEXT, "there is no such context, or none is current");
    require(context->retained, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the primary context is not retained");
}

}  // namespace

CUresult enter(const char *name, Needs needs, void (*body)(void *), void *closure) {
    // As with the real driver; and the mutex may belong to a thread that the child does not have.
    if (forked) return CUDA_ERROR_NOT_INITIALIZED;
    std::lock_guard lock(driver_mutex);
    try {
        if (CUresult injected = inside_runtime ? CUDA_SUCCESS : injected_failure(name)) return injected;
        require(needs == Needs::nothing || initialised, CUDA_ERROR_NOT_INITIALIZED, "");
        if (needs == Needs::context) {
            check_context(current_context());
            check_health(current_context());
        }
        body(closure);
        return CUDA_SUCCESS;
    } catch (const Refusal &refusal) {
        if (!refusal.reason.empty())
            fprintf(stderr, "virtual node: %s refused: %s\n", name, refusal.reason.c_str());
        return refusal.code;
    }
}

CUcontext current_context() { return context_depth ? context_stack[context_depth - 1] : nullptr; }
CUcontext device_by_index(int index) { return &all_devices[index]; }
int device_count() { return visible_devices.size(); }

CUcontext device_at(int ordinal) {
    require(ordinal >= 0 && ordinal < device_count(), CUDA_ERROR_INVALID_DEVICE, "no such device");
    return visible_devices[ordinal];
}

void check_health(CUcontext context) {
    CUresult error = context->error;
    require(!error, error, "");
}

void kill_context(CUcontext context, CUresult code, const std::string &reason) {
    // Printed first: a host thread may end the process as soon as it sees the error.
    if (!context->error)
        fprintf(stderr, "virtual node: GPU %d, pid %d: %s\n", context->index, getpid(), reason.c_str());
    CUresult healthy = CUDA_SUCCESS;
    context->error.compare_exchange_strong(healthy, code);
}

int setting(const char *variable, int fallback) {
    const char *text = getenv(variable);
    return text ? atoi(text) : fallback;
}

uint64_t now_ns() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

CUresult cuInit(unsigned flags) {
    return entry(__func__, Needs::nothing, [&] {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "flags must be 0");
        initialise();
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return entry(__func__, Needs::init, [&] { (*context = device_at(device))->retained++; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return entry(__func__, Needs::init, [&] {
        require(device_at(device)->retained, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
        device_at(device)->retained--;
    });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    return entry(__func__, Needs::init, [&] { *flags = 0, *active = device_at(device)->retained > 0; });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    return entry(__func__, Needs::init, [&] { *context = current_context(); });
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return entry(__func__, Needs::init, [&] {
        require(current_context(), CUDA_ERROR_INVALID_CONTEXT, "");
        *device = current_context()->ordinal;
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return entry(__func__, Needs::init, [&] {
        if (context) check_context(context);
        if (context_depth) context_depth--;
        if (context) context_stack[context_depth++] = context;
    });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return entry(__func__, Needs::init, [&] {
        check_context(context);
        require(context_depth < int(std::size(context_stack)), CUDA_ERROR_OUT_OF_MEMORY,
                "pushes are never popped");
        context_stack[context_depth++] = context;
    });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    return entry(__func__, Needs::init, [&] {
        require(context_depth, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
        if (context) *context = current_context();
        context_depth--;
    });
}
