/* The reduction in AVX2 and F16C. A tail shorter than a vector goes to the portable code. */
#include "reduce.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,f16c")))
#define INLINE static inline __attribute__((always_inline)) AVX2

enum { VECTOR = 32, UNROLL = 4 };

/* The running total for one vector of input. Only the half types, widened to fp32, need `second`. */
typedef struct {
    __m256i first, second;
} total;

INLINE __m256 floats(__m256i bits) { return _mm256_castsi256_ps(bits); }
INLINE __m256d doubles(__m256i bits) { return _mm256_castsi256_pd(bits); }
INLINE __m256i float_bits(__m256 value) { return _mm256_castps_si256(value); }
INLINE __m256i double_bits(__m256d value) { return _mm256_castpd_si256(value); }

INLINE total load(int dtype, const char *from) {
    if (dtype == SC_FLOAT16)
        return (total){float_bits(_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from))),
                       float_bits(_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from + 1)))};
    __m256i bits = _mm256_loadu_si256((const __m256i *)from);
    if (dtype == SC_BFLOAT16) /* even and odd elements, which needs no shuffle */
        return (total){_mm256_slli_epi32(bits, 16), _mm256_and_si256(bits, _mm256_set1_epi32((int)0xFFFF0000))};
    return (total){bits, bits};
}

/* On a tie or a NaN, x86 max and min return their second operand, so both orders are taken. */
INLINE __m256i combine_f32(int op, __m256 a, __m256 b) {
    if (op == SC_MIN) return float_bits(_mm256_min_ps(a, b)) | float_bits(_mm256_min_ps(b, a));
    if (op == SC_MAX)
        return (float_bits(_mm256_max_ps(a, b)) & float_bits(_mm256_max_ps(b, a))) |
               float_bits(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
    return float_bits(_mm256_add_ps(a, b));
}

INLINE __m256i combine_f64(int op, __m256d a, __m256d b) {
    if (op == SC_MIN) return double_bits(_mm256_min_pd(a, b)) | double_bits(_mm256_min_pd(b, a));
    if (op == SC_MAX)
        return (double_bits(_mm256_max_pd(a, b)) & double_bits(_mm256_max_pd(b, a))) |
               double_bits(_mm256_cmp_pd(a, b, _CMP_UNORD_Q));
    return double_bits(_mm256_add_pd(a, b));
}

INLINE __m256i combine(int dtype, int op, __m256i a, __m256i b) {
    if (dtype == SC_INT32) {
        if (op == SC_MAX) return _mm256_max_epi32(a, b);
        return op == SC_MIN ? _mm256_min_epi32(a, b) : _mm256_add_epi32(a, b);
    }
    if (dtype == SC_INT64) {
        if (op == SC_MAX) return _mm256_blendv_epi8(b, a, _mm256_cmpgt_epi64(a, b));
        return op == SC_MIN ? _mm256_blendv_epi8(a, b, _mm256_cmpgt_epi64(a, b)) : _mm256_add_epi64(a, b);
    }
    return dtype == SC_FLOAT64 ? combine_f64(op, doubles(a), doubles(b)) : combine_f32(op, floats(a), floats(b));
}

INLINE total accumulate(int dtype, int op, total sum, const char *from) {
    total next = load(dtype, from);
    return (total){combine(dtype, op, sum.first, next.first), combine(dtype, op, sum.second, next.second)};
}

INLINE __m256i divide(int dtype, __m256i sum, int world) {
    if (dtype == SC_INT32 || dtype == SC_INT64) return sum;
    if (dtype == SC_FLOAT64) return double_bits(_mm256_div_pd(doubles(sum), _mm256_set1_pd(world)));
    return float_bits(_mm256_div_ps(floats(sum), _mm256_set1_ps((float)world)));
}

/* A sum of bf16 values that is NaN has an empty lower half, so rounding cannot carry out of it. */
INLINE __m256i to_bfloat16(int op, total sum) {
    __m256i upper = _mm256_blend_epi16(_mm256_srli_epi32(sum.first, 16), sum.second, 0xAA);
    if (op == SC_MAX || op == SC_MIN) return upper;
    __m256i lower = _mm256_blend_epi16(sum.first, _mm256_slli_epi32(sum.second, 16), 0xAA);
    __m256i is_even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
    return _mm256_add_epi16(upper, _mm256_srli_epi16(_mm256_subs_epu16(lower, is_even), 15));
}

INLINE void finish(int dtype, int op, int world, total sum, char *target, char *copy, size_t at) {
    if (op == SC_AVG) sum = (total){divide(dtype, sum.first, world), divide(dtype, sum.second, world)};
    __m256i bits = sum.first;
    if (dtype == SC_BFLOAT16) bits = to_bfloat16(op, sum);
    if (dtype == SC_FLOAT16)
        bits = _mm256_set_m128i(_mm256_cvtps_ph(floats(sum.second), _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(floats(sum.first), _MM_FROUND_TO_NEAREST_INT));
    _mm256_storeu_si256((__m256i *)(target + at), bits);
    if (copy) _mm256_storeu_si256((__m256i *)(copy + at), bits);
}

/* Reduces `vectors` at a time while they fit, and returns where it stopped. */
INLINE size_t sweep(int dtype, int op, int vectors, const char *const *inputs, int world, size_t at, size_t end,
                    char *target, char *copy) {
    for (; at + (size_t)vectors * VECTOR <= end; at += (size_t)vectors * VECTOR) {
        total sums[UNROLL];
        for (int v = 0; v < vectors; v++) sums[v] = load(dtype, inputs[0] + at + v * VECTOR);
        for (int rank = 1; rank < world; rank++)
            for (int v = 0; v < vectors; v++) sums[v] = accumulate(dtype, op, sums[v], inputs[rank] + at + v * VECTOR);
        for (int v = 0; v < vectors; v++) finish(dtype, op, world, sums[v], target, copy, at + (size_t)v * VECTOR);
    }
    return at;
}

INLINE void reduce(int dtype, int op, const char *const *inputs, int world, size_t start, size_t end, char *target,
                   char *copy) {
    size_t at = start;
    if (world == 2) /* a local array stays in registers, where `inputs` is reloaded after every store */
        at = sweep(dtype, op, UNROLL, (const char *[]){inputs[0], inputs[1]}, 2, at, end, target, copy);
    at = sweep(dtype, op, UNROLL, inputs, world, at, end, target, copy);
    at = sweep(dtype, op, 1, inputs, world, at, end, target, copy);
    if (at == end) return;
    _mm256_zeroupper();
    sc_portable_reducers[dtype][op](inputs, world, at, end, target, copy);
}

DEFINE_REDUCERS(sc_avx2_reducers, AVX2);

/* glibc would use `rep movsb` or run backwards, and both are slower on lines that another core holds. */
AVX2 void *sc_avx2_copy(void *to, const void *from, size_t bytes) {
    size_t at = 0;
    for (; at + UNROLL * VECTOR <= bytes; at += UNROLL * VECTOR) {
        const __m256i *source = (const __m256i *)((const char *)from + at);
        __m256i *target = (__m256i *)((char *)to + at), bits[UNROLL];
        for (int v = 0; v < UNROLL; v++) bits[v] = _mm256_loadu_si256(source + v);
        for (int v = 0; v < UNROLL; v++) _mm256_storeu_si256(target + v, bits[v]);
    }
    if (at < bytes) memcpy((char *)to + at, (const char *)from + at, bytes - at);
    return to;
}

#endif
