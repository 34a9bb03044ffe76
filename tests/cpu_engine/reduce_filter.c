/* Runs the reduction as a filter, so that it can be tested under an emulator too.
 *
 * Usage: reduce_filter portable|chosen|hostile
 * Input: any number of (dtype, op, world, bytes as 64-bit words; one buffer per rank).
 * Output: the target and its copy for each. `hostile` is `chosen` in the worst floating-point mode. */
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

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    fputs(sc_vector_path(), stderr);
    uint64_t header[4], mode = strcmp(argv[1], "hostile") ? USUAL : HOSTILE;
    while (fread(header, sizeof header, 1, stdin)) {
        sc_call call = {.dtype = (int)header[0], .op = (int)header[1]};
        size_t world = header[2], bytes = header[3];
        char *memory = malloc((world + 2) * bytes), *target = memory + world * bytes;
        if (fread(memory, bytes, world, stdin) != world) return 2;
        const char *inputs[SC_MAX_CPU_RANKS];
        for (size_t rank = 0; rank < world; rank++) inputs[rank] = memory + rank * bytes;

        set_mode(mode);
        if (strcmp(argv[1], "portable"))
            sc_reduce(&call, inputs, (int)world, bytes, target, target + bytes);
        else
            sc_portable_reducers[call.dtype][call.op](inputs, (int)world, 0, bytes, target, target + bytes);
        if (get_mode() != mode) return 3;
        set_mode(USUAL);
        fwrite(target, bytes, 2, stdout);
        free(memory);
    }
    return 0;
}
