/* Runs a seeded sequence of calls with ranks as threads, for ThreadSanitizer to watch.
 *
 * Usage: race_driver WORLD SEED
 * Size, collective and algorithm change with every call, ranks fall behind at random, and each
 * overwrites its buffers between calls. The last call is a mismatch. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine.h"

enum { CALLS = 150, MAX_WORLD = 8, MAX_COUNT = 1500, WORKSPACE = 4096 };

static int world;
static unsigned seed;
static sc_engine *engines[MAX_WORLD];

static void will_block(sc_host *host) { (void)host; }
static bool interrupted(sc_host *host) { return !host; }

static void require(bool holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "%s\n", complaint);
    _exit(1);
}

static int input_of(int rank, int number, size_t index) { return (rank + 1) * (number + (int)index); }

static int answer_of(const sc_call *call, int rank, int number, size_t index) {
    if (call->collective == SC_ALL_GATHER) return input_of((int)(index / call->count), number, index % call->count);
    if (call->collective == SC_REDUCE_SCATTER) index += (size_t)rank * call->count;
    return input_of(0, number, index) * world * (world + 1) / 2;
}

static sc_call draw_call(unsigned *dice) {
    static const size_t limits[] = {4, 40, 400, MAX_COUNT};
    static const int collectives[] = {SC_ALL_REDUCE, SC_ALL_REDUCE, SC_ALL_REDUCE, SC_ALL_GATHER, SC_REDUCE_SCATTER};
    sc_call call = {.dtype = SC_INT32, .op = SC_SUM};
    size_t limit = limits[rand_r(dice) % 4];
    call.count = (size_t)rand_r(dice) % limit;
    call.collective = collectives[rand_r(dice) % 5];
    call.algorithm = rand_r(dice) % 2 ? SC_ONE_SHOT : SC_TWO_SHOT;
    call.signature = call.count << SC_COUNT_SHIFT;
    return call;
}

static void *run_rank(void *argument) {
    int rank = (int)(intptr_t)argument;
    unsigned shared_dice = seed, own_dice = seed * MAX_WORLD + (unsigned)rank + 1;
    sc_host host = {will_block, interrupted};
    int source[MAX_WORLD * MAX_COUNT], spare[MAX_WORLD * MAX_COUNT];

    for (int number = 0; number < CALLS; number++) {
        sc_call call = draw_call(&shared_dice);
        size_t inputs = call.count * (call.collective == SC_REDUCE_SCATTER ? (size_t)world : 1);
        size_t outputs = call.count * (call.collective == SC_ALL_GATHER ? (size_t)world : 1);
        int *target = inputs == outputs && rand_r(&own_dice) % 2 ? source : spare;
        for (size_t i = 0; i < inputs; i++) source[i] = input_of(rank, number, i);
        if (rand_r(&own_dice) % 64 == 0) usleep(2000);
        require(sc_run(engines[rank], &call, source, target, &host) == 0, "a call failed");
        for (size_t i = 0; i < outputs; i++) require(target[i] == answer_of(&call, rank, number, i), "wrong value");
    }

    sc_call last = {.count = rank ? MAX_COUNT : 1, .algorithm = rank ? SC_TWO_SHOT : SC_ONE_SHOT, .dtype = SC_INT32};
    last.signature = last.count << SC_COUNT_SHIFT;
    require(sc_run(engines[rank], &last, source, source, &host) == SC_FAULT_MISMATCH, "mismatch missed");
    return NULL;
}

static void *zeroed(size_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

int main(int argc, char **argv) {
    require(argc == 3, "usage: race_driver WORLD SEED");
    world = atoi(argv[1]);
    seed = (unsigned)atoi(argv[2]);
    size_t bytes = sc_segment_bytes(world, WORKSPACE);
    void *segments[MAX_WORLD], *control = zeroed(SC_CONTROL_RECORDS + MAX_WORLD * SC_RECORD_BYTES);
    pthread_t threads[MAX_WORLD];
    for (int rank = 0; rank < world; rank++) segments[rank] = zeroed(bytes);
    for (int rank = 0; rank < world; rank++) {
        engines[rank] = sc_open(rank, world, segments, bytes, control);
        sc_set_timeout(engines[rank], 30000000000);
        pthread_create(&threads[rank], NULL, run_rank, (void *)(intptr_t)rank);
    }
    for (int rank = 0; rank < world; rank++) {
        pthread_join(threads[rank], NULL);
        sc_close(engines[rank]);
    }
    return 0;
}
