// Base causality order, as vector clocks.
//
// A clock with an entry per GPU thread would be too large, so it has one per block, which advances at
// each block sync, and entries only for those threads that released something since their last one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

// When, and by which thread, an operation was done.
struct Stamp {
    uint16_t slot;    // a block index of one stream; later launches use it again
    uint16_t thread;  // within the block
    uint32_t epoch;   // block syncs and kernel ends so far, in this slot
    uint32_t step;    // releases so far, by this thread

    bool same_thread_and_epoch(const Stamp &other) const {
        return slot == other.slot && thread == other.thread && epoch == other.epoch;
    }
    bool operator==(const Stamp &other) const { return same_thread_and_epoch(other) && step == other.step; }
};

// A set of operations that is closed under base causality order.
class Clock {
  public:
    bool covers(const Stamp &stamp) const {
        if (covers_epoch(stamp)) return true;
        for (const Stamp &known : threads)
            if (known.same_thread_and_epoch(stamp)) return stamp.step <= known.step;
        return false;
    }

    // Adds what one thread did up to `stamp`.
    void add(const Stamp &stamp) {
        if (covers_epoch(stamp)) return;
        for (Stamp &known : threads)
            if (known.same_thread_and_epoch(stamp))
                return void(known.step = std::max(known.step, stamp.step));
        threads.push_back(stamp);
    }

    // Adds what a whole block did before `epoch`.
    void add_block(uint16_t slot, uint32_t epoch) {
        if (epochs.size() <= slot) epochs.resize(slot + 1);
        epochs[slot] = std::max(epochs[slot], epoch);
        drop_covered_threads();
    }

    void join(const Clock &other) {
        if (epochs.size() < other.epochs.size()) epochs.resize(other.epochs.size());
        for (size_t slot = 0; slot < other.epochs.size(); slot++)
            epochs[slot] = std::max(epochs[slot], other.epochs[slot]);
        drop_covered_threads();
        for (const Stamp &stamp : other.threads) add(stamp);
    }

  private:
    std::vector<uint32_t> epochs;
    std::vector<Stamp> threads;

    bool covers_epoch(const Stamp &stamp) const {
        return stamp.slot < epochs.size() && stamp.epoch < epochs[stamp.slot];
    }

    void drop_covered_threads() {
        auto covered = [&](const Stamp &stamp) { return covers_epoch(stamp); };
        threads.erase(std::remove_if(threads.begin(), threads.end(), covered), threads.end());
    }
};
