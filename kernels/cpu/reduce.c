/* Chooses the vector path at load time, and runs it in the default floating-point mode. */
#include "reduce.h"

#include <string.h>

#include "state.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <fenv.h>
#endif

enum { HEADS_BYTES = 4096 };

static sc_reducer *const (*reducers)[OPS] = sc_portable_reducers;
static void *(*copier)(void *, const void *, size_t) = memcpy;
static const char *path_name = "portable";

const char *sc_vector_path(void) { return path_name; }

void sc_copy(char *to, const char *from, size_t bytes) { copier(to, from, bytes); }

#if defined(__x86_64__)

__attribute__((constructor)) static void choose_path(void) {
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C)) {
        reducers = sc_avx2_reducers;
        copier = sc_avx2_copy;
        path_name = "avx2";
    }
}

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
    reducers[call->dtype][call->op](inputs, world, 0, bytes, target, copy);
    if (changed) restore_mode(&saved);
}
