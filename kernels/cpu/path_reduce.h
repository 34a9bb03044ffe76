/* The reduction, for every path: see path.h. */

/* The running total for one vector of input. Only the half types, widened to fp32, need `second`. */
typedef struct {
    words first, second;
} total;

INLINE total load(int dtype, const char *from) {
    if (dtype == SC_FLOAT16) return (total){(words)load_float16(from), (words)load_float16(from + VECTOR_BYTES / 2)};
    words bits = load_words(from);
    if (dtype == SC_BFLOAT16) return (total){bits << 16, bits & 0xFFFF0000}; /* even and odd elements: no shuffle */
    return (total){bits, bits};
}

/* Where neither is greater, they are equal or one is NaN. Then the bits decide, which puts -0 below +0. */
#define COMBINE_REALS(op, a, b)                                                                      \
    (op == SC_MAX   ? CHOOSE(a > b, a, CHOOSE(b > a, b, CHOOSE(a == b, (words)a & (words)b, all(~0u)))) \
     : op == SC_MIN ? CHOOSE(a < b, a, CHOOSE(b < a, b, (words)a | (words)b))                        \
                    : (words)(a + b))

#define COMBINE_INTEGERS(op, a, b, unsigned_vector) \
    (op == SC_MAX ? CHOOSE(a > b, a, b) : op == SC_MIN ? CHOOSE(a < b, a, b) : (words)((unsigned_vector)a + (unsigned_vector)b))

INLINE words combine(int dtype, int op, words a, words b) {
    if (dtype == SC_INT32) return COMBINE_INTEGERS(op, (integers)a, (integers)b, words);
    if (dtype == SC_INT64) return COMBINE_INTEGERS(op, (long_integers)a, (long_integers)b, long_words);
    if (dtype == SC_FLOAT64) return COMBINE_REALS(op, (doubles)a, (doubles)b);
    return COMBINE_REALS(op, (floats)a, (floats)b);
}

INLINE total accumulate(int dtype, int op, total sum, const char *from) {
    total next = load(dtype, from);
    return (total){combine(dtype, op, sum.first, next.first), combine(dtype, op, sum.second, next.second)};
}

INLINE words divide(int dtype, words sum, int world) {
    if (dtype == SC_INT32 || dtype == SC_INT64) return sum;
    return dtype == SC_FLOAT64 ? (words)((doubles)sum / (double)world) : (words)((floats)sum / (float)world);
}

INLINE words finish(int dtype, int op, int world, total sum) {
    if (op == SC_AVG) sum = (total){divide(dtype, sum.first, world), divide(dtype, sum.second, world)};
    if (dtype == SC_BFLOAT16) {
        if (op == SC_SUM || op == SC_AVG) sum = (total){round_to_bfloat16(sum.first), round_to_bfloat16(sum.second)};
        return sum.first >> 16 | (sum.second & 0xFFFF0000);
    }
    if (dtype != SC_FLOAT16) return sum.first;
    char halves[VECTOR_BYTES];
    store_float16(halves, (floats)sum.first);
    store_float16(halves + VECTOR_BYTES / 2, (floats)sum.second);
    return load_words(halves);
}

INLINE void reduce_vectors(int dtype, int op, int vectors, const char *const *inputs, int world, size_t at, char *target,
                           char *copy) {
    total sums[UNROLL];
    for (int v = 0; v < vectors; v++) sums[v] = load(dtype, inputs[0] + at + v * VECTOR_BYTES);
    for (int rank = 1; rank < world; rank++)
        for (int v = 0; v < vectors; v++) sums[v] = accumulate(dtype, op, sums[v], inputs[rank] + at + v * VECTOR_BYTES);
    for (int v = 0; v < vectors; v++) {
        words bits = finish(dtype, op, world, sums[v]);
        store_words(target + at + v * VECTOR_BYTES, bits);
        if (copy) store_words(copy + at + v * VECTOR_BYTES, bits);
    }
}

/* Sums whole strides, in streams where there are enough of them, and returns where it stopped. */
INLINE size_t sum_strides(int dtype, const char *const *inputs, int world, size_t bytes, char *target, char *copy, int streams) {
    size_t part = part_bytes(bytes, streams), at = part ? bytes - bytes % part : 0;
    for (size_t first = 0; first < part; first += STRIDE)
        for (size_t each = first; each < at; each += part) reduce_vectors(dtype, SC_SUM, UNROLL, inputs, world, each, target, copy);
    for (; at + STRIDE <= bytes; at += STRIDE) reduce_vectors(dtype, SC_SUM, UNROLL, inputs, world, at, target, copy);
    return at;
}

/* What is shorter than a vector goes through the same reducer, padded with zeros. */
static TARGET void reduce_tail(sc_reducer *reducer, const char *const *inputs, int world, size_t at, size_t end,
                               char *target, char *copy) {
    words padded[SC_MAX_CPU_RANKS], result;
    const char *terms[SC_MAX_CPU_RANKS];
    for (int rank = 0; rank < world; rank++) {
        padded[rank] = all(0);
        terms[rank] = memcpy(&padded[rank], inputs[rank] + at, end - at);
    }
    reducer(terms, world, VECTOR_BYTES, (char *)&result, NULL, 1);
    memcpy(target + at, &result, end - at);
    if (copy) memcpy(copy + at, &result, end - at);
}

INLINE size_t reduce(int dtype, int op, const char *const *inputs, int world, size_t bytes, char *target, char *copy, int streams) {
    size_t at = 0;
    if (op == SC_SUM && world == 2) /* a local array stays in registers, where `inputs` is reloaded after every store */
        at = sum_strides(dtype, (const char *[]){inputs[0], inputs[1]}, 2, bytes, target, copy, streams);
    else if (op == SC_SUM)
        at = sum_strides(dtype, inputs, world, bytes, target, copy, streams);
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) reduce_vectors(dtype, op, 1, inputs, world, at, target, copy);
    return at;
}

/* Its four buffers are streams enough, so it needs no parts. The loads come first, since some CPUs hold a load behind
 * any store at the same offset of another page. */
INLINE void reduce_and_relay(int dtype, int op, const char *const *inputs, size_t bytes, char *target, char *copy, sc_relay relay) {
    enum { VECTORS = LINE / VECTOR_BYTES };
    const char *pair[] = {inputs[0], inputs[1]};
    for (size_t at = 0; at < bytes; at += LINE) {
        words arrived[VECTORS], leaving[VECTORS];
        for (int v = 0; v < VECTORS; v++) arrived[v] = load_words(relay.through + at + v * VECTOR_BYTES);
        for (int v = 0; v < VECTORS; v++) leaving[v] = load_words(relay.from + at + v * VECTOR_BYTES);
        reduce_vectors(dtype, op, VECTORS, pair, 2, at, target, copy);
        for (int v = 0; v < VECTORS; v++) store_words(relay.to + at + v * VECTOR_BYTES, arrived[v]);
        for (int v = 0; v < VECTORS; v++) store_words(relay.through + at + v * VECTOR_BYTES, leaving[v]);
    }
}

#define FOR_EACH_OP(apply, dtype) apply(dtype, SUM) apply(dtype, AVG) apply(dtype, MAX) apply(dtype, MIN)
#define FOR_EACH_REDUCER(apply)                                                                   \
    FOR_EACH_OP(apply, FLOAT32) FOR_EACH_OP(apply, FLOAT16) FOR_EACH_OP(apply, BFLOAT16)          \
    FOR_EACH_OP(apply, FLOAT64) FOR_EACH_OP(apply, INT32) FOR_EACH_OP(apply, INT64)

#define DEFINE_REDUCER(dtype, op)                                                                             \
    static TARGET void reduce_##dtype##_##op(const char *const *inputs, int world, size_t bytes, char *target, \
                                             char *copy, int streams) {                                        \
        size_t at = reduce(SC_##dtype, SC_##op, inputs, world, bytes, target, copy, streams);                  \
        if (at < bytes) reduce_tail(reduce_##dtype##_##op, inputs, world, at, bytes, target, copy);            \
    }                                                                                                          \
    static TARGET void relay_##dtype##_##op(const char *const *inputs, size_t bytes, char *target, char *copy, \
                                            sc_relay relay) {                                                  \
        reduce_and_relay(SC_##dtype, SC_##op, inputs, bytes, target, copy, relay);                             \
    }
FOR_EACH_REDUCER(DEFINE_REDUCER)

#define LIST_REDUCER(dtype, op) [SC_##dtype][SC_##op] = reduce_##dtype##_##op,
#define LIST_RELAYER(dtype, op) [SC_##dtype][SC_##op] = relay_##dtype##_##op,
#define REDUCERS FOR_EACH_REDUCER(LIST_REDUCER)
#define RELAYERS FOR_EACH_REDUCER(LIST_RELAYER)
