// Everything that waits: entering and leaving a call, the barriers, the inboxes and the only spin loop.
// docs/protocol.md says why it is safe. triton/sync.py is the same protocol.
#pragma once
#include "message.cuh"

// Polls until `ready()`, or until `give_up(now)` returns a fault. Returns that fault, or 0.
template <class Ready, class GiveUp>
DEVICE u32 spin(Ready ready, GiveUp give_up) {
    u64 checked = 0;
#pragma unroll 1
    for (u32 polls = 1; !ready(); ++polls) {
        if (polls % SC_POLLS_PER_CHECK) continue;
        u64 now = clock_ns();
        if (!checked) checked = now;
        if (now - checked < SC_PATIENCE_NS) continue;
        checked = now;
        if (u32 fault = give_up(now)) return fault;
    }
    return 0;
}

DEVICE Vector escape_marker(Vector vector) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
        if (vector.word[i] == SC_MARKER) vector.word[i] = SC_ESCAPED_MARKER;
    return vector;
}

DEVICE u32 largest_word(const Vector &vector) {
    return max(max(vector.word[0], vector.word[1]), max(vector.word[2], vector.word[3]));
}

// One thread's view of one call. Every thread of a block constructs it and calls its barriers and leave().
struct Call {
    const Arguments &args;
    const u32 rank;
    u64 number;
    bool first;       // this block was the first of its grid to arrive
    u32 fault = 0;    // once set, this thread sends, waits for and reads nothing more
    u32 missing = 0;  // the peers it was waiting for then, one bit each

    // Takes the call's number.
    DEVICE explicit Call(const Arguments &args) : args(args), rank(ARG(RANK)) {
        __shared__ u64 shared_sequence;
        wait_for_previous_kernel();
        if (threadIdx.x == 0) {
            // The grid's arrivals add up to one call, so the number advances only when the last block has read it.
            u32 arrivals = blockIdx.x + 1 < gridDim.x ? 1 : SC_MAX_BLOCKS + 1 - gridDim.x;
            shared_sequence = fetch_add_relaxed_gpu(sequence(), (arrivals << SC_SEQUENCE_ARRIVAL_SHIFT) + 1);
        }
        __syncthreads();
        u64 taken = shared_sequence;
        number = (taken >> SC_SEQUENCE_CALL_SHIFT) + 1;
        u32 arrived = (u32(taken) >> SC_SEQUENCE_ARRIVAL_SHIFT) % SC_MAX_BLOCKS;
        first = arrived == 0;
        // If more blocks are running than this grid has had arrive, some belong to another call.
        int siblings = arrived < gridDim.x ? arrived : arrived + gridDim.x - SC_MAX_BLOCKS;
        if (int(taken & SC_SEQUENCE_RUNNING) > siblings) fault = SC_FAULT_OVERLAP;
        if (taken & SC_SEQUENCE_POISONED) fault = SC_FAULT_POISONED;
    }

    DEVICE bool ok() const { return fault == 0; }

    // Sends the signature to the peers and the host. Once per call; the entry barrier does it itself.
    // It falls to the first block, since a later one may be poisoned by a sibling that failed.
    DEVICE void announce(bool to_peers = true) const {
        if (!first || !ok()) return;
        if (threadIdx.x == rank) store_pair_relaxed_sys(record() + SC_RECORD_CALL, number, signature());
        if (to_peers && pairs_with_peer()) store_relaxed_sys(signature_slot(threadIdx.x, rank), signature());
    }

    // The `step`-th peer after this rank. Ranks that write in this order use different links at any moment.
    DEVICE u32 peer_after(u32 step) const { return rank + step - (rank + step >= SC_WORLD ? SC_WORLD : 0); }

    DEVICE u64 record() const { return ARG(CONTROL) + SC_CONTROL_RECORDS + rank * SC_RECORD_BYTES; }

    DEVICE u64 buffer(u32 owner) const { return region(owner, SC_BUFFER_REGION); }

    DEVICE u64 inbox(u32 owner, u32 kind) const { return region(owner, kind + u32(number) % 2); }

    // Returns once every peer has entered this call with the same signature. It orders no data.
    DEVICE void agree() {
        check_signature();
        sync_block();
        admit_next_kernel();
    }

    // What this block wrote before a barrier is visible after it to the same block of every rank.
    DEVICE void entry_barrier() {
        signal(SC_ENTRY_FLAGS);
        announce();         // only now, or the signal's release would wait for these stores to be acknowledged
        check_signature();  // first, because a peer with another grid may never signal this block
        await(SC_ENTRY_FLAGS);
        admit_next_kernel();
    }

    DEVICE void exit_barrier() {
        signal(SC_EXIT_FLAGS);
        await(SC_EXIT_FLAGS);
    }

    // Copies this block's share of the input to this rank's buffer.
    DEVICE void stage() const {
        if (ok()) FOR_OWN_OFFSETS(offset, u32(ARG(BYTES))) {
            store_vector(buffer(rank) + offset, load_tensor(args, ARG(SOURCE), offset));
        }
    }

    // Reads the vector at `offset` of every rank's buffer, but for rank `skipped`.
    DEVICE void read_buffers(Vector (&into)[SC_WORLD], u32 offset, u32 skipped = SC_WORLD) const {
#pragma unroll
        for (u32 peer = 0; peer < SC_WORLD; ++peer) {
            into[peer] = {};
            load_vector_if(into[peer], buffer(peer) + offset, peer != skipped);
        }
    }

    // Reads the vector at `offset` of every peer's buffer, and this rank's straight from its `tensor`.
    // That one is put in place last, so that all the loads are in flight together.
    DEVICE void read_peers(Vector (&into)[SC_WORLD], u32 offset, u64 tensor, u32 tensor_offset) const {
        read_buffers(into, offset, rank);
        Vector own = load_tensor(args, tensor, tensor_offset);
#pragma unroll
        for (u32 peer = 0; peer < SC_WORLD; ++peer)
#pragma unroll
            for (int i = 0; i < 4; ++i) into[peer].word[i] = peer == rank ? own.word[i] : into[peer].word[i];
    }

    // Waits for the vector at `address + peer * stride` from each peer in `senders`, then puts the marker back.
    // The other entries of `into` are left as they are, and must not hold the marker.
    DEVICE void receive(Vector (&into)[SC_WORLD], u64 address, u32 stride, u32 senders) {
        fault = spin_on_peers([&] {
#pragma unroll
            for (u32 peer = 0; peer < SC_WORLD; ++peer)
                load_vector_relaxed_sys_if(into[peer], address + peer * stride, senders >> peer & 1);
            u32 largest = 0;
#pragma unroll
            for (u32 peer = 0; peer < SC_WORLD; ++peer) largest = max(largest, largest_word(into[peer]));
            return largest != SC_MARKER;
        });
        if (!ok()) {
#pragma unroll
            for (u32 peer = 0; peer < SC_WORLD; ++peer) missing |= u32(largest_word(into[peer]) == SC_MARKER) << peer;
            return;
        }
#pragma unroll
        for (u32 peer = 0; peer < SC_WORLD; ++peer)
            if (senders >> peer & 1)
                store_vector_relaxed_sys(address + peer * stride, {SC_MARKER, SC_MARKER, SC_MARKER, SC_MARKER});
    }

    DEVICE u32 all_peers() const { return (1 << SC_WORLD) - 1 - (1 << rank); }

    DEVICE void leave() {
        if (__syncthreads_or(fault)) return fail();
        if (threadIdx.x) return;
        // The release lets a sibling that fails later overwrite this block's output with NaN.
        if (gridDim.x > 1) add_release_gpu(sequence(), -1ull);
        else add_relaxed_gpu(sequence(), -1ull);
    }

  private:
    DEVICE u64 workspace(u32 owner) const { return ARG(WORKSPACES) + owner * ARG(WORKSPACE_BYTES); }
    DEVICE u64 region(u32 owner, u32 index) const {
        return workspace(owner) + SC_HEADER_BYTES + index * ARG(REGION_BYTES);
    }
    DEVICE u64 sequence() const { return ARG(STATE) + SC_STATE_SEQUENCE; }
    DEVICE u64 signature() const { return ARG(SIGNATURE) | number % (1 << SC_TAG_BITS); }
    DEVICE u64 signature_slot(u32 owner, u32 sender) const {
        return workspace(owner) + SC_SIGNATURES + (u32(number) % 2 * SC_MAX_GPU_RANKS + sender) * 8;
    }
    DEVICE u64 flag(u32 owner, u32 flags, u32 sender) const {
        return workspace(owner) + flags + (blockIdx.x * SC_MAX_GPU_RANKS + sender) * 8;
    }

    // Thread p of each block signals and waits for rank p.
    DEVICE bool pairs_with_peer() const { return threadIdx.x < SC_WORLD && threadIdx.x != rank && ok(); }

    // The deadline runs by the host's clock, so time for which the job is suspended is no peer's fault.
    template <class Ready>
    DEVICE u32 spin_on_peers(Ready ready) const {
        u64 start = 0;
        return spin(ready, [&](u64) -> u32 {
            if (load_relaxed_sys(ARG(CONTROL) + SC_CONTROL_ABORT)) return SC_FAULT_STOPPED;
            u64 now = load_relaxed_sys(record() + SC_RECORD_CLOCK);
            u64 timeout = ARG(TIMEOUT_NS) ? ARG(TIMEOUT_NS) : load_relaxed_sys(record() + SC_RECORD_TIMEOUT);
            if (!start) start = now;
            return now - start > timeout + SC_CLOCK_STEP_NS ? SC_FAULT_TIMEOUT : 0;
        });
    }

    DEVICE void await_siblings() const {
        u64 start = 0;
        spin([&] { return !(load_acquire_gpu(sequence()) & SC_SEQUENCE_BUSY); },
             [&](u64 now) -> u32 {
                 if (!start) start = now;
                 return now - start > SC_SIBLING_WAIT_NS;
             });
    }

    template <class Ready>
    DEVICE void wait_for_peer(Ready ready) {
        fault = spin_on_peers(ready);
        if (!ok()) missing = 1 << threadIdx.x;
    }

    // A block sync after which every thread has stopped if any had.
    DEVICE void sync_block() {
        if (__syncthreads_or(fault) && ok()) fault = SC_FAULT_POISONED;
    }

    DEVICE void check_signature() {
        if (!pairs_with_peer()) return;
        u64 difference;
        wait_for_peer([&] {
            difference = load_relaxed_sys(signature_slot(rank, threadIdx.x)) ^ signature();
            return difference % (1 << SC_TAG_BITS) == 0;
        });
        if (ok() && difference) fault = SC_FAULT_MISMATCH;
    }

    DEVICE void signal(u32 flags) {
        sync_block();
        if (pairs_with_peer()) store_release_sys(flag(threadIdx.x, flags, rank), number);
    }

    DEVICE void await(u32 flags) {
        if (pairs_with_peer()) wait_for_peer([&] { return load_acquire_sys(flag(rank, flags, threadIdx.x)) >= number; });
        sync_block();
    }

    // Records the fault, poisons the communicator, and has one block of the grid fill the result with NaN.
    // A poisoned call touches only the state and its own result, since all else may be unmapped by then.
    DEVICE void fail() {
        if (fault && fault != SC_FAULT_POISONED) {
#pragma unroll 1
            for (u32 peer = 0; peer < SC_WORLD; ++peer)
                if (missing >> peer & 1) store_relaxed_sys(record() + SC_RECORD_MISSING + peer * 8, 1);
            if (fault == SC_FAULT_TIMEOUT) store_relaxed_sys(record() + SC_RECORD_EXPIRED, ARG(TIMEOUT_NS));
        }
        __syncthreads();
        if (fault && fault != SC_FAULT_POISONED) store_release_sys(record() + SC_RECORD_FAULTS + fault * 8, 1);
        __syncthreads();
        bool fills = false;
        if (threadIdx.x == 0) {
            fetch_or_relaxed_gpu(sequence(), SC_SEQUENCE_POISONED);
            // The first block to claim this result for this launch fills it, unless an earlier chunk has.
            u64 claim = (ARG(RESULT) + 1) << SC_TAG_BITS | number % (1 << SC_TAG_BITS);
            u64 change = exchange_relaxed_gpu(ARG(STATE) + SC_STATE_FILLER, claim) ^ claim;
            add_release_gpu(sequence(), -1ull);
            fills = change >> (ARG(CONTINUES) ? SC_TAG_BITS : 0);
            if (fills) await_siblings();
        }
        if (__syncthreads_or(fills)) fill_result_with_nan(args);
    }
};

DEVICE void splat(Vector (&into)[SC_WORLD], Vector vector) {
#pragma unroll
    for (u32 peer = 0; peer < SC_WORLD; ++peer) into[peer] = vector;
}
