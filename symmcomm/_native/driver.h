/* The part of the CUDA driver that a call needs. The driver is opened at run time, so the extension
 * builds and loads without CUDA. The structs restate the driver's CUlaunchConfig ABI. */
#ifndef SYMMCOMM_DRIVER_H
#define SYMMCOMM_DRIVER_H

#include "native.h"

enum { EVENT_DISABLE_TIMING = 2 };

typedef struct {
    int id;
    union {
        int allowed, domain;
        unsigned cluster[3];
        uint64_t words[8];
    } value;
} LaunchAttribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    LaunchAttribute *attributes;
    unsigned attribute_count;
} LaunchConfig;

/* Each returns a CUresult. None needs the GIL. */
#define DRIVER_FUNCTIONS(F)                                                                               \
    F(launch, cuLaunchKernelEx, const LaunchConfig *, void *function, void **parameters, void **extra)    \
    F(get_context, cuCtxGetCurrent, void **)                                                              \
    F(push_context, cuCtxPushCurrent_v2, void *)                                                          \
    F(pop_context, cuCtxPopCurrent_v2, void **)                                                           \
    F(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int *)                                    \
    F(capture_info, cuStreamGetCaptureInfo_v2, void *, int *status, uint64_t *id, void *, void *, void *) \
    F(create_user_object, cuUserObjectCreate, void **, void *data, void (*)(void *), unsigned, unsigned)  \
    F(retain_user_object, cuGraphRetainUserObject, void *graph, void *object, unsigned, unsigned flags)   \
    F(query_stream, cuStreamQuery, void *)                                                                \
    F(wait_for_event, cuStreamWaitEvent, void *stream, void *event, unsigned flags)                       \
    F(create_event, cuEventCreate, void **, unsigned flags)                                               \
    F(record_event, cuEventRecord, void *event, void *stream)                                             \
    F(query_event, cuEventQuery, void *)                                                                  \
    F(destroy_event, cuEventDestroy_v2, void *)

#define DECLARE(field, name, ...) int (*field)(__VA_ARGS__);
extern struct Driver { DRIVER_FUNCTIONS(DECLARE) } driver;

bool open_driver(void);

/* Where a call ends. Its stream would not do for that: by the next call it may hold long work that is not ours. */
typedef struct {
    void *event, *stream;
    uint64_t capture;
} End;

/* Events that are done with. Making one costs more than recording it. */
typedef struct {
    int count;
    void *handles[256];
} Spares;

/* Issues a communicator's launches and events. */
typedef struct {
    PyObject_HEAD
    void *context;
    PyObject *current_stream; /* a function that returns its handle */
    PyObject *error;          /* makes an exception from a driver function's name and its CUresult */
    PyObject *graphs;         /* those that hold one of its calls */
    int dependent_launch;
    End last, last_captured; /* of the eager calls, and of those in graphs */
    bool is_released;
    Spares spares[2]; /* those without a time, and those with one */
} Launcher;

/* Its methods in events.c. */
PyObject *launcher_event(Launcher *self, PyObject *const *args, Py_ssize_t given);
PyObject *launcher_divert(Launcher *self, PyObject *const *args, Py_ssize_t given);
/* Gives PyTorch's current stream, unless the launcher is diverted. Returns false with an exception set. */
bool read_stream(const Launcher *launcher, void **stream);

/* These four need no GIL. `enter_context` makes it current, and says in `*pushed` what `leave_context` must undo. */
int enter_context(void *context, bool *pushed);
void leave_context(bool pushed);
/* Sets `*id` to that of the capture which the stream is in, or to 0. */
int capture_of(void *stream, uint64_t *id);
/* Asks about an event or a stream without disturbing another thread's capture. */
int query(void *context, int (*function)(void *), void *handle);

/* Counts the graph that the stream is capturing, if any, in a Graphs. It needs no GIL, and the stream's context. */
void add_graph(PyObject *graphs, void *stream);

#endif
