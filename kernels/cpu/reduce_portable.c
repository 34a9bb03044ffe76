/* The reduction in plain C. Its loops have no branches, so the compiler can vectorise them anywhere. */
#include <math.h>
#include <string.h>

#include "reduce.h"

#define INLINE static inline __attribute__((always_inline))
#define REINTERPRET(from, to, value) (((union { from in; to out; }){.in = (value)}).out)

enum { BLOCK = 256 }; /* elements accumulated at a time */

typedef union {
    float f32[BLOCK];
    double f64[BLOCK];
    int32_t i32[BLOCK];
    int64_t i64[BLOCK];
} block;

INLINE uint32_t bits_of(float value) { return REINTERPRET(float, uint32_t, value); }
INLINE float float_of(uint32_t bits) { return REINTERPRET(uint32_t, float, bits); }

/* A `?:` would become a branch wherever one of its sides could raise a floating-point exception. */
INLINE uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

INLINE float from_float16(uint32_t half) {
    uint32_t magnitude = half & 0x7FFF;
    uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7C00, 224 << 23, 112 << 23);
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of((half & 0x8000) << 16 | choose(magnitude < 0x0400, subnormal, normal));
}

INLINE uint16_t to_float16(float value) {
    uint32_t bits = bits_of(value), magnitude = bits & 0x7FFFFFFF;
    /* At 0.5 the spacing of floats is that of fp16's subnormals, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    uint32_t half = choose(magnitude < bits_of(0x1p-14f), subnormal, normal);
    half = choose(magnitude >= bits_of(0x1p16f), 0x7C00, half);
    half = choose(magnitude > 0x7F800000, 0x7E00, half);
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)choose(isnan(value), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* Picking with the operands in both orders gives both zeros of a tie, and both sides of a NaN. */
#define DEFINE_COMBINE(name, real, word)                                  \
    INLINE real name(int op, real a, real b) {                            \
        if (op == SC_SUM || op == SC_AVG) return a + b;                   \
        bool keep_a = op == SC_MAX ? a > b : a < b;                       \
        bool keep_b = op == SC_MAX ? b > a : b < a;                       \
        word x = REINTERPRET(real, word, keep_a ? a : b);                 \
        word y = REINTERPRET(real, word, keep_b ? b : a);                 \
        word nan = -(word)isunordered(a, b);                              \
        return REINTERPRET(word, real, op == SC_MAX ? (x & y) | nan : x | y); \
    }
DEFINE_COMBINE(combine_f32, float, uint32_t)
DEFINE_COMBINE(combine_f64, double, uint64_t)

#define DEFINE_COMBINE_INTEGERS(name, integer, word)                      \
    INLINE integer name(int op, integer a, integer b) {                   \
        if (op == SC_MAX) return a > b ? a : b;                           \
        if (op == SC_MIN) return a < b ? a : b;                           \
        return (integer)((word)a + (word)b);                              \
    }
DEFINE_COMBINE_INTEGERS(combine_i32, int32_t, uint32_t)
DEFINE_COMBINE_INTEGERS(combine_i64, int64_t, uint64_t)

INLINE float load_f32(int dtype, const char *input, size_t i) {
    if (dtype == SC_FLOAT32) return ((const float *)input)[i];
    uint32_t half = ((const uint16_t *)input)[i];
    return dtype == SC_FLOAT16 ? from_float16(half) : float_of(half << 16);
}

INLINE void accumulate(int dtype, int op, bool first, block *total, const char *input, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (dtype == SC_FLOAT64) {
            double value = ((const double *)input)[i];
            total->f64[i] = first ? value : combine_f64(op, total->f64[i], value);
        } else if (dtype == SC_INT32) {
            int32_t value = ((const int32_t *)input)[i];
            total->i32[i] = first ? value : combine_i32(op, total->i32[i], value);
        } else if (dtype == SC_INT64) {
            int64_t value = ((const int64_t *)input)[i];
            total->i64[i] = first ? value : combine_i64(op, total->i64[i], value);
        } else {
            float value = load_f32(dtype, input, i);
            total->f32[i] = first ? value : combine_f32(op, total->f32[i], value);
        }
    }
}

INLINE void finish(int dtype, int op, int world, const block *total, char *target, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (dtype == SC_FLOAT64) {
            ((double *)target)[i] = op == SC_AVG ? total->f64[i] / world : total->f64[i];
        } else if (dtype == SC_INT32) {
            ((int32_t *)target)[i] = total->i32[i];
        } else if (dtype == SC_INT64) {
            ((int64_t *)target)[i] = total->i64[i];
        } else {
            float value = op == SC_AVG ? total->f32[i] / (float)world : total->f32[i];
            if (dtype == SC_FLOAT32)
                ((float *)target)[i] = value;
            else
                ((uint16_t *)target)[i] = dtype == SC_FLOAT16 ? to_float16(value) : to_bfloat16(value);
        }
    }
}

INLINE void reduce(int dtype, int op, const char *const *inputs, int world, size_t start, size_t end, char *target,
                   char *copy) {
    size_t size = element_bytes(dtype);
    block total;
    for (size_t at = start; at < end; at += BLOCK * size) {
        size_t left = (end - at) / size, count = left < BLOCK ? left : BLOCK;
        accumulate(dtype, op, true, &total, inputs[0] + at, count);
        for (int rank = 1; rank < world; rank++) accumulate(dtype, op, false, &total, inputs[rank] + at, count);
        finish(dtype, op, world, &total, target + at, count);
        if (copy) memcpy(copy + at, target + at, count * size);
    }
}

DEFINE_REDUCERS(sc_portable_reducers, );
