// One launch as it runs: all of its GPU threads take turns on the stream's host thread.
#pragma once

#include <vector>

#include "faults.h"

struct Launch {
    const vn_kernel *kernel;
    CUcontext device;
    uint32_t grid[3], block[3];
    uint32_t shared_bytes;
    std::vector<uint8_t> parameters;
};

void run_grid(const Launch &launch);

struct Block;

// The range that a site last touched, with its access already checked.
struct Window {
    uint64_t start, end;
    bool is_peer;
};

struct Grid {
    const Launch &launch;
    Faults &faults;
    std::vector<Window> windows;  // by site
    bool progressed;              // in this round; a grid that only spins lets other processes run
    bool interrupted;             // by a failure or a stall
    bool failed;
};

struct Thread : vn_thread {
    Grid *grid;
    Block *block;
    uint8_t *shared, *local;
    int site;
    enum { running, waiting, released } state;
    bool polled, stored;  // since its last backward branch
    bool gave_way;        // at the backward branch where it is suspended
    uint32_t iterations, warp_mask, warp_value;
};

// Makes the device's error sticky, naming the thread and the source line. Returns 0, to suspend the thread.
int fail(Thread &thread, int site, CUresult code, const std::string &reason);
