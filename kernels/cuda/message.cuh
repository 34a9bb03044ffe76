// The kernel's arguments, and access to the caller's tensors as 16-byte vectors.
// Offsets are in bytes. A tensor may start at any even address and end inside a vector.
#pragma once
#include "ptx.cuh"

struct Arguments {
    u64 word[SC_ARGUMENT_COUNT];
#if SC_BATCH
    struct {
        u64 address, bytes, end;  // `end`: where its last vector ends in the message
    } segments[SC_MAX_SEGMENTS];
#endif
};

#define ARG(name) (args.word[SC_ARG_##name])
#define KERNEL(name) \
    extern "C" __global__ void __launch_bounds__(SC_THREADS, 1) symmcomm_##name(const __grid_constant__ Arguments args)

// Every phase of a kernel walks its offsets with this loop, so a thread owns the same ones throughout.
#define FOR_OWN_OFFSETS(offset, end)                                                         \
    _Pragma("unroll 1") for (u32 offset = (blockIdx.x * SC_THREADS + threadIdx.x) * SC_VECTOR_BYTES; \
                             offset < (end); offset += gridDim.x * SC_THREADS * SC_VECTOR_BYTES)

DEVICE u32 round_up(u32 bytes, u32 multiple) { return (bytes + multiple - 1) / multiple * multiple; }

DEVICE u32 shard_bytes(u32 bytes) { return round_up(bytes, SC_WORLD * SC_SHARD_ALIGNMENT) / SC_WORLD; }

// Where a vector of the message lies, and how many bytes of its tensor are left from there.
struct Place {
    u64 address;
    u32 left;

    DEVICE bool whole() const { return u32(address) % SC_VECTOR_BYTES == 0 && left >= SC_VECTOR_BYTES; }
};

DEVICE Place locate(const Arguments &args, u64 tensor, u32 offset) {
#if SC_BATCH
    u32 index = 0;
#pragma unroll
    for (u32 step = SC_MAX_SEGMENTS / 2; step; step /= 2)
        if (u32(args.segments[index + step - 1].end) <= offset) index += step;
    u32 bytes = args.segments[index].bytes;
    u32 inside = offset - (u32(args.segments[index].end) - round_up(bytes, SC_VECTOR_BYTES));
    return {args.segments[index].address + inside, bytes - inside};
#else
    return {tensor + offset, u32(ARG(BYTES)) - offset};
#endif
}

// Bytes past the tensor's end read as zero.
DEVICE Vector load_tensor(const Arguments &args, u64 tensor, u32 offset) {
    Place place = locate(args, tensor, offset);
    Vector vector = {};
    if (place.whole()) {
        load_vector_if(vector, place.address, true);
    } else {
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            if (2 * i < place.left) vector.word[i / 2] |= load_half_word(place.address + 2 * i) << 16 * (i % 2);
    }
    return vector;
}

DEVICE void store_tensor(const Arguments &args, u64 tensor, u32 offset, Vector vector) {
    Place place = locate(args, tensor, offset);
    if (place.whole()) {
        store_vector(place.address, vector);
    } else {
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            if (2 * i < place.left) store_half_word(place.address + 2 * i, vector.word[i / 2] >> 16 * (i % 2));
    }
}

// All ones is NaN in every floating-point type. One block does all of it, or a few at once if calls overlap.
DEVICE void fill_with_nan(u64 address, u64 bytes) {
#pragma unroll 1
    for (u64 offset = 2 * threadIdx.x; offset < bytes; offset += 2 * SC_THREADS)
        store_half_word_relaxed_gpu(address + offset, 0xFFFF);
}

DEVICE void fill_result_with_nan(const Arguments &args) {
#if SC_BATCH
#pragma unroll 1
    for (u32 i = 0; i < SC_MAX_SEGMENTS; ++i) fill_with_nan(args.segments[i].address, args.segments[i].bytes);
#else
    fill_with_nan(ARG(RESULT), ARG(RESULT_BYTES));
#endif
}
