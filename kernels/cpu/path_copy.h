/* The copies, for every path: see path.h. */

INLINE void copy_stride(char *to, const char *from) {
    words bits[UNROLL];
    for (int v = 0; v < UNROLL; v++) bits[v] = load_words(from + v * VECTOR_BYTES);
    for (int v = 0; v < UNROLL; v++) store_words(to + v * VECTOR_BYTES, bits[v]);
}

/* glibc may use `rep movsb` or run backwards, and on many CPUs both are slower on lines that another core holds. */
static TARGET void copy_bytes(char *to, const char *from, size_t bytes, int streams) {
    size_t part = part_bytes(bytes, streams), at = part ? bytes - bytes % part : 0;
    for (size_t first = 0; first < part; first += STRIDE)
        for (size_t each = first; each < at; each += part) copy_stride(to + each, from + each);
    for (; at + STRIDE <= bytes; at += STRIDE) copy_stride(to + at, from + at);
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) store_words(to + at, load_words(from + at));
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}

static TARGET void stream_bytes(char *to, const char *from, size_t bytes, char *copy) {
    size_t head = -(uintptr_t)to % LINE, at = head < bytes ? head : bytes;
    memcpy(to, from, at);
    if (copy) memcpy(copy, from, at);
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) {
        words bits = load_words(from + at);
        stream_words(to + at, bits);
        if (copy) store_words(copy + at, bits);
    }
    end_streaming();
    memcpy(to + at, from + at, bytes - at);
    if (copy) memcpy(copy + at, from + at, bytes - at);
}
