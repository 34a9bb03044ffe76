// The kernel's arguments, and access to the caller's tensors as 16-byte vectors.
// Offsets are in bytes. A tensor may start at any multiple of UNIT, and end inside a vector.
#pragma once
#include "ptx.cuh"

constexpr u32 UNIT = SC_DTYPE == SC_BYTES ? 1 : 2;  // the bytes of one access at a tensor's edge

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
        for (u32 at = 0; at < SC_VECTOR_BYTES; at += UNIT)
            if (at < place.left) vector.word[at / 4] |= load_narrow<UNIT>(place.address + at) << 8 * (at % 4);
    }
    return vector;
}

DEVICE void store_tensor(const Arguments &args, u64 tensor, u32 offset, Vector vector) {
    Place place = locate(args, tensor, offset);
    if (place.whole()) {
        store_vector(place.address, vector);
    } else {
#pragma unroll
        for (u32 at = 0; at < SC_VECTOR_BYTES; at += UNIT)
            if (at < place.left) store_narrow<UNIT>(place.address + at, vector.word[at / 4] >> 8 * (at % 4));
    }
}

// One block does all of it, or a few at once if calls overlap.
DEVICE void fill_with_nan(const Arguments &args, u64 address, u64 bytes) {
#pragma unroll 1
    for (u64 offset = UNIT * threadIdx.x; offset < bytes; offset += UNIT * SC_THREADS)
        store_narrow_relaxed_gpu<UNIT>(address + offset, UNIT == 1 ? ARG(NAN_BYTE) : 0xFFFF);
}

DEVICE void fill_result_with_nan(const Arguments &args) {
#if SC_BATCH
#pragma unroll 1
    for (u32 i = 0; i < SC_MAX_SEGMENTS; ++i) fill_with_nan(args, args.segments[i].address, args.segments[i].bytes);
#else
    fill_with_nan(args, ARG(RESULT), ARG(RESULT_BYTES));
#endif
}
