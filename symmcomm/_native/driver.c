#include "driver.h"

#include <dlfcn.h>

enum { CAPTURE_MODE_RELAXED = 2 };

struct Driver driver;

bool open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return PyErr_Format(PyExc_OSError, "cannot open the CUDA driver: %s", dlerror());
#define LOOK_UP(field, name, ...)                \
    if (!(driver.field = dlsym(library, #name))) \
        return PyErr_Format(PyExc_OSError, "the CUDA driver has no " #name "; one for CUDA 12 or later is needed");
    DRIVER_FUNCTIONS(LOOK_UP)
    return true;
}

int enter_context(void *context, bool *pushed) {
    void *current = NULL;
    int error = driver.get_context(&current);
    *pushed = !error && current != context && !(error = driver.push_context(context));
    return error;
}

void leave_context(bool pushed) {
    void *popped;
    if (pushed) driver.pop_context(&popped);
}

int capture_of(void *stream, uint64_t *id) {
    int status = 0;
    uint64_t found = 0;
    /* The default stream cannot be captured. */
    int error = stream ? driver.capture_info(stream, &status, &found, NULL, NULL, NULL) : 0;
    *id = status ? found + 1 : 0;
    return error;
}

int query(void *context, int (*function)(void *), void *handle) {
    bool pushed;
    int mode = CAPTURE_MODE_RELAXED, error = enter_context(context, &pushed);
    if (!error && !(error = driver.exchange_capture_mode(&mode))) {
        error = function(handle);
        driver.exchange_capture_mode(&mode);
    }
    leave_context(pushed);
    return error;
}
