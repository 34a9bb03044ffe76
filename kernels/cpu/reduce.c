/* Lists the vector paths, and runs them in the default floating-point mode. */
#include "reduce.h"

#include "state.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <fenv.h>
#endif

enum { HEADS_BYTES = 4096 };

static const sc_path *const paths[] = {
#if defined(__x86_64__)
    &sc_avx512_path,
    &sc_avx2_path,
#elif defined(__aarch64__)
    &sc_neon_path,
#endif
    &sc_portable_path,
};

enum { PATHS = sizeof paths / sizeof *paths };
static const sc_path *supported[PATHS];

/* Once, since a virtual machine traps each question to the CPU. */
__attribute__((constructor)) static void find_supported(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
#endif
    int count = 0;
    for (int index = 0; index < PATHS; index++)
        if (paths[index]->is_supported()) supported[count++] = paths[index];
}

const sc_path *sc_supported_path(int index) { return index < PATHS ? supported[index] : NULL; }

#if defined(__x86_64__)

typedef unsigned float_mode;
enum { MXCSR_DEFAULT = 0x1F80, MXCSR_STATUS = 0x3F };

/* Writing the mode stalls the pipeline, so it is left alone when it is already right. */
static inline bool leave_mode(float_mode *saved) {
    *saved = _mm_getcsr();
    if ((*saved & ~MXCSR_STATUS) == MXCSR_DEFAULT) return false;
    _mm_setcsr(MXCSR_DEFAULT);
    return true;
}

static inline void restore_mode(const float_mode *saved) { _mm_setcsr(*saved); }

#elif defined(__aarch64__)

typedef uint64_t float_mode;

static inline bool leave_mode(float_mode *saved) {
    __asm__ volatile("mrs %0, fpcr" : "=r"(*saved));
    if (*saved) __asm__ volatile("msr fpcr, xzr" ::: "memory");
    return *saved != 0;
}

static inline void restore_mode(const float_mode *saved) { __asm__ volatile("msr fpcr, %0" ::"r"(*saved) : "memory"); }

#else

typedef fenv_t float_mode;

static inline bool leave_mode(float_mode *saved) { return fegetenv(saved) == 0 && fesetenv(FE_DFL_ENV) == 0; }

static inline void restore_mode(const float_mode *saved) { fesetenv(saved); }

#endif

/* The hardware's prefetcher takes a while to start, and a small message is over by then. */
static inline void fetch_heads(const char *const *inputs, int world, size_t bytes) {
    for (size_t at = 0; at < bytes && at * (size_t)world < HEADS_BYTES; at += LINE_BYTES)
        for (int rank = 0; rank < world; rank++) __builtin_prefetch(inputs[rank] + at);
}

void sc_reduce(const sc_call *call, const char *const *inputs, int world, size_t bytes, char *target, char *copy) {
    fetch_heads(inputs, world, bytes);
    float_mode saved;
    bool changed = leave_mode(&saved);
    call->tuning.path->reducers[call->dtype][call->op](inputs, world, bytes, target, copy, call->tuning.streams);
    if (changed) restore_mode(&saved);
}

void sc_reduce_and_relay(const sc_call *call, const char *const *inputs, size_t bytes, char *target, char *copy, sc_relay relay) {
    float_mode saved;
    bool changed = leave_mode(&saved);
    call->tuning.path->relayers[call->dtype][call->op](inputs, bytes, target, copy, relay);
    if (changed) restore_mode(&saved);
}

void sc_normalise(const sc_call *call, const char *const *inputs, int world, size_t start, size_t bytes) {
    fetch_heads(inputs, world, bytes);
    float_mode saved;
    bool changed = leave_mode(&saved);
    size_t size = element_bytes(call->dtype);
    call->tuning.path->normalisers[call->dtype](call->norm, inputs, world, start / size, bytes / size);
    if (changed) restore_mode(&saved);
}
