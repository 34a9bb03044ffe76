/* Runs the reduction as a filter, so that it can be tested under an emulator too.
 *
 * Usage: reduce_filter [PATH [hostile]]; `hostile` sets the worst floating-point mode. It prints its path on stderr.
 * Input: any number of a `request`, one buffer per rank and, for a norm, its residual and its weight.
 * Output for each: the target and its copy, or the norm's result, new residual and any scales. The whole lines of
 * two ranks' reduction follow once more, from the loop that also relays, and then the first and the second input. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "reduce.h"

#if defined(__x86_64__)
/* Flushing of inputs and results, rounding towards zero, and every exception unmasked. */
static const uint64_t HOSTILE = 0xE040, USUAL = 0x1F80;
static void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static uint64_t get_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3Fu; }
#else
/* Flushing, and rounding towards zero. */
static const uint64_t HOSTILE = 7 << 22, USUAL = 0;
static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
static uint64_t get_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
#endif

typedef struct {
    uint64_t dtype, op, world, bytes;
    uint64_t hidden; /* 0 for no norm */
    uint64_t has_residual, wide_residual, wide_weight, quantises, span_bytes, round_once;
    double eps, scale, weight_offset;
} request;

static char *take(size_t bytes) {
    char *memory = malloc(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) exit(2);
    return memory;
}

static void give(void *memory, size_t bytes) {
    fwrite(memory, 1, bytes, stdout);
    free(memory);
}

static uint64_t mode;

static void check_mode(void) {
    if (get_mode() != mode) exit(3);
    set_mode(USUAL);
}

static void reduce(const request *asked, sc_call call, const char **inputs) {
    char *target = malloc(asked->bytes), *copy = malloc(asked->bytes);
    set_mode(mode);
    sc_reduce(&call, inputs, (int)asked->world, asked->bytes, target, copy);
    check_mode();
    give(target, asked->bytes);
    give(copy, asked->bytes);
}

/* The copy takes the place of an input, as it does in a mailbox. */
static void relay(size_t bytes, sc_call call, const char **inputs) {
    char *target = malloc(bytes + 1), *copy = memcpy(malloc(bytes + 1), inputs[1], bytes);
    sc_relay copies = {malloc(bytes + 1), memcpy(malloc(bytes + 1), inputs[0], bytes), inputs[1]};
    set_mode(mode);
    sc_reduce_and_relay(&call, (const char *[]){inputs[0], copy}, bytes, target, copy, copies);
    check_mode();
    give(target, bytes);
    give(copy, bytes);
    give(copies.to, bytes);
    give(copies.through, bytes);
}

static void normalise(const request *asked, sc_call call, const char **inputs) {
    size_t size = element_bytes(call.dtype), count = asked->bytes / size;
    size_t residual_bytes = count * (asked->wide_residual ? 4 : size), out_bytes = asked->quantises ? count : asked->bytes;
    size_t scales_bytes = asked->quantises ? count / asked->hidden * 4 : 0;
    char *residual = take(residual_bytes), *weight = take(asked->hidden * (asked->wide_weight ? 4 : size));
    sc_norm norm = {
        .out = malloc(out_bytes),
        .residual = asked->has_residual ? residual : NULL,
        .weight = weight,
        .new_residual = residual,
        .scales = scales_bytes ? malloc(scales_bytes) : NULL,
        .hidden = asked->hidden,
        .eps = (float)asked->eps,
        .scale_value = (float)asked->scale,
        .weight_offset = (float)asked->weight_offset,
        .round_once = asked->round_once,
        .wide_residual = asked->wide_residual,
        .wide_weight = asked->wide_weight,
    };
    call.norm = &norm;
    set_mode(mode);
    for (size_t at = 0; at < asked->bytes; at += asked->span_bytes) {
        size_t left = asked->bytes - at;
        sc_normalise(&call, inputs, (int)asked->world, at, left < asked->span_bytes ? left : asked->span_bytes);
        for (size_t rank = 0; rank < asked->world; rank++) inputs[rank] += asked->span_bytes;
    }
    check_mode();
    give(norm.out, out_bytes);
    give(residual, residual_bytes);
    if (scales_bytes) give(norm.scales, scales_bytes);
    free(weight);
}

int main(int argc, char **argv) {
    sc_tuning tuning = {.path = sc_supported_path(0)};
    for (int index = 0; argc > 1 && sc_supported_path(index); index++)
        if (!strcmp(sc_supported_path(index)->name, argv[1])) tuning.path = sc_supported_path(index);
    fputs(tuning.path->name, stderr);
    mode = argc > 2 ? HOSTILE : USUAL;
    for (request asked; fread(&asked, sizeof asked, 1, stdin);) {
        char *memory = take(asked.world * asked.bytes);
        const char *inputs[SC_MAX_CPU_RANKS];
        for (size_t rank = 0; rank < asked.world; rank++) inputs[rank] = memory + rank * asked.bytes;
        tuning.streams = 1 << asked.world % 3;
        sc_call call = {.dtype = (int)asked.dtype, .op = (int)asked.op, .tuning = tuning};
        (asked.hidden ? normalise : reduce)(&asked, call, inputs);
        if (!asked.hidden && asked.world == 2) relay(asked.bytes / LINE_BYTES * LINE_BYTES, call, inputs);
        free(memory);
    }
    return 0;
}
