#include "python_work.h"

#include <dlfcn.h>
#include <unistd.h>

#include "capture.h"
#include "faults.h"

namespace {

std::atomic<int> python_items;    // in a queue or in a graph
std::atomic<int> python_running;  // at this moment
std::atomic<bool> python_closed;

struct PythonItem {
    PythonItem() { python_items++; }
    ~PythonItem() { python_items--; }
};

template <class Function>
Function *python_api(const char *name) {
    return reinterpret_cast<Function *>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

PythonMayRun::PythonMayRun() {
    if (!python_items || python_closed) return;
    if (python_api<int()>("PyGILState_Check")()) thread_state = python_api<void *()>("PyEval_SaveThread")();
}

PythonMayRun::~PythonMayRun() {
    if (!thread_state) return;
    // Whoever has the GIL now may be waiting for the driver.
    driver_mutex.unlock();
    python_api<void(void *)>("PyEval_RestoreThread")(thread_state);
    driver_mutex.lock();
}

// Whether work for this stream must go through its queue (1) or its capture (2), rather than run at once (0).
VN_EXPORT CUresult vn_stream_state(CUstream handle, int ordinal, int *state) {
    return entry(__func__, Needs::init, [&] {
        CUcontext device = device_at(ordinal);
        CUstream stream = handle ? resolve(handle) : legacy_stream_of(device);
        check_health(device);
        Faults &faults = faults_of(device->index);
        *state = stream->capture ? 2 : !is_idle(stream) || faults.stalled || faults.delay_ns;
    });
}

// `function` returns non-zero if it failed, which counts as a device-side assertion.
VN_EXPORT CUresult vn_submit_python(CUstream handle, int ordinal, int (*function)(long), long key) {
    return entry(__func__, Needs::init, [&] {
        CUcontext device = device_at(ordinal);
        submit(handle ? resolve(handle) : legacy_stream_of(device),
               [=, item = std::make_shared<PythonItem>()] {
                   python_running++;
                   if (!python_closed && function(key))
                       kill_context(device, CUDA_ERROR_ASSERT, "a PyTorch op failed");
                   python_running--;
               });
    });
}

// An interpreter that is shutting down cannot be entered.
VN_EXPORT void vn_close_python() {
    python_closed = true;
    while (python_running) usleep(200);
}
