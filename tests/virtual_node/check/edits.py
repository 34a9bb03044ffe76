"""Bugs that the checker must find, as edits to a copy of a kernel's source."""

from collections.abc import Callable
from dataclasses import dataclass

from .kernels import Kernel, Replacement

Replacements = tuple[tuple[str, str, str], ...]  # as in `Replacement`


@dataclass(frozen=True)
class Edit:
    applies: Callable[[Kernel], bool]
    cuda: Replacements
    triton: Replacements
    scenario: str = "healthy"

    def replacements(self, kernel: Kernel) -> tuple[Replacement, ...]:
        return tuple(Replacement(*each) for each in getattr(self, kernel.language))


def _has_barriers(kernel: Kernel) -> bool:
    return kernel.calls("entry_barrier")


def _pushes(kernel: Kernel) -> bool:
    return kernel.calls("receive")


def _pushes_in_place(kernel: Kernel) -> bool:
    """`push_rmsnorm` never writes its input, so any block may send any row."""
    return _pushes(kernel) and not kernel.calls("normalise")


def _is_collective(kernel: Kernel) -> bool:
    return kernel.calls("leave")


def _stands_for_all(kernel: Kernel) -> bool:
    """Every kernel fails through the same code, so one in each language is edited."""
    return kernel.stem == "push_one_shot"


def _votes(kernel: Kernel) -> bool:
    return kernel.stem == "vote"


def _broadcasts(kernel: Kernel) -> bool:
    return kernel.stem == "broadcast"


def _in_ptx(old: str, new: str) -> tuple[Replacements, Replacements]:
    return (("ptx.cuh", old, new),), (("ptx.py", old, new),)


def _in_both(*edits: tuple[Replacements, Replacements]) -> tuple[Replacements, Replacements]:
    return sum((cuda for cuda, _ in edits), ()), sum((triton for _, triton in edits), ())


def _reverse_blocks_after(cuda: str, triton: str) -> tuple[Replacements, Replacements]:
    reverse = "first += (tl.num_programs(0) - 1 - 2 * tl.program_id(0)) * THREADS * 16"
    return (
        (("", cuda, f"{cuda}\n#define blockIdx uint3{{gridDim.x - 1 - blockIdx.x, 0, 0}}"),),
        (("", triton, f"{triton}\n    {reverse}"),),
    )


_ENTRY = "call.entry_barrier();", "status = sync.entry_barrier(args, sequence, status, WORLD, ARCH)"
_EXIT = "call.exit_barrier();", "status = sync.exit_barrier(args, sequence, status, WORLD)"
_AGREE = "call.agree();", "status = sync.agree(args, sequence, status, WORLD, ARCH)"
_PARITY = "kind + u32(number) % 2", "SCATTER_REGION + _number(sequence) % 2"
_WAIT = "griddepcontrol.wait;"

EDITS = {
    "no-entry-barrier": Edit(  # the signatures are still exchanged
        _has_barriers,
        (("", _ENTRY[0], f"call.announce(); {_AGREE[0]}"),),
        (("", _ENTRY[1], f"sync.announce(args, sequence, status, WORLD)\n    {_AGREE[1]}"),),
    ),
    "no-exit-barrier": Edit(_has_barriers, (("", _EXIT[0], ""),), (("", _EXIT[1], ""),)),
    "release-relaxed": Edit(_has_barriers, *_in_ptx("st.release.sys", "st.relaxed.sys")),
    "acquire-relaxed": Edit(_has_barriers, *_in_ptx("ld.acquire.sys", "ld.relaxed.sys")),
    "flags-at-gpu-scope": Edit(
        _has_barriers,
        *_in_both(_in_ptx("st.release.sys", "st.release.gpu"), _in_ptx("ld.acquire.sys", "ld.acquire.gpu")),
    ),
    "no-sync-before-signal": Edit(
        _has_barriers,
        (("sync.cuh", "signal(u32 flags) {\n        sync_block();", "signal(u32 flags) {"),),
        (("sync.py", 'every rank."""\n    status = ptx.sync_block(status)', 'every rank."""'),),
    ),
    "counter-frozen": Edit(
        _is_collective,
        (("sync.cuh", "number = (taken >> SC_SEQUENCE_CALL_SHIFT) + 1;", "number = 1;"),),
        (("sync.py", "(sequence >> layout.SEQUENCE_CALL_SHIFT) + 1", "sequence * 0 + 1"),),
    ),
    "ownership-changes": Edit(_has_barriers, *_reverse_blocks_after(*_ENTRY)),
    "push-ownership-changes": Edit(_pushes_in_place, *_reverse_blocks_after(*_AGREE)),
    "polls-at-gpu-scope": Edit(_pushes, *_in_ptx("ld.relaxed.sys.global.v4", "ld.relaxed.gpu.global.v4")),
    "no-marker-restore": Edit(
        _pushes,
        (("sync.cuh", "if (senders >> peer & 1)\n", "if (false)\n"),),
        (("ptx.py", "spin, *restore, ", "spin, "),),
    ),
    "one-inbox-half": Edit(
        _pushes, (("sync.cuh", _PARITY[0], "kind"),), (("sync.py", _PARITY[1], "SCATTER_REGION"),)
    ),
    "per-block-parity": Edit(  # each block counts its own calls, in the flag that a rank has for itself
        _pushes,
        (
            ("sync.cuh", _PARITY[0], "kind + load_relaxed_sys(flag(rank, SC_EXIT_FLAGS, rank)) % 2"),
            (
                "sync.cuh",
                "if (threadIdx.x) return;",
                "if (threadIdx.x) return; add_relaxed_gpu(flag(rank, SC_EXIT_FLAGS, rank), 1);",
            ),
        ),
        (
            ("sync.py", _PARITY[1], "SCATTER_REGION + tl.load(_word(_calls(args)), volatile=True) % 2"),
            (
                "sync.py",
                "def _record(args: Arguments) -> tl.tensor:",
                "def _calls(args):\n"
                "    return _flag(args, layout.EXIT_FLAGS, own_rank(args), own_rank(args))\n"
                "@triton.jit\n"
                "def _record(args):",
            ),
            (
                "sync.py",
                "    if ptx.any_in_block(status):",
                "    failed = ptx.any_in_block(status)\n"
                "    ptx.decrement_relaxed_gpu(_calls(args), _lanes(status) == 0)\n"
                "    if failed:",
            ),
        ),
    ),
    "no-marker-escape": Edit(
        _pushes,
        (("sync.cuh", "= SC_ESCAPED_MARKER;", "= SC_MARKER;"),),
        (("sync.py", "layout.ESCAPED_MARKER", "layout.MARKER"),),
    ),
    "access-before-grid-wait": Edit(
        lambda kernel: kernel.stem != "poison",
        (("", ") {\n    Call call(args);", ") {\n    load_relaxed_sys(ARG(STATE));\n    Call call(args);"),),
        (
            (
                "",
                "\n) -> None:\n",
                "\n) -> None:\n    tl.load(args.source.to(tl.pointer_type(tl.uint8)), volatile=True)\n",
            ),
        ),
    ),
    "poison-before-grid-wait": Edit(
        lambda kernel: kernel.stem == "poison", (("ptx.cuh", _WAIT, ""),), (), scenario="poisoned"
    ),
    "abort-ignored": Edit(
        _stands_for_all,
        (("sync.cuh", "load_relaxed_sys(ARG(CONTROL) + SC_CONTROL_ABORT)", "false"),),
        (
            (
                "ptx.py",
                "ld.relaxed.sys.global.u64 word, [{control}+{layout.CONTROL_ABORT}];",
                "mov.u64 word, 0;",
            ),
        ),
        scenario="aborted",
    ),
    "timeout-ignored": Edit(
        _stands_for_all,
        (("sync.cuh", "now - start > timeout + SC_CLOCK_STEP_NS", "false"),),
        (("ptx.py", "sub.u64 waited, now, start;", "mov.u64 waited, 0;"),),
        scenario="absent",
    ),
    "own-timeout-ignored": Edit(
        _stands_for_all,
        (("sync.cuh", "ARG(TIMEOUT_NS) ? ", "false ? "),),
        (("ptx.py", "mov.u64 word, {timeout_ns};", "mov.u64 word, 0;"),),
        scenario="absent",
    ),
    "record-timeout-ignored": Edit(
        _stands_for_all,
        (("sync.cuh", "load_relaxed_sys(record() + SC_RECORD_TIMEOUT)", "0"),),
        (("ptx.py", "@again ld.relaxed.sys.global.u64 word, [{record}+{layout.RECORD_TIMEOUT}];", ""),),
        scenario="slow",
    ),
    "timeout-by-gpu-clock": Edit(
        _stands_for_all,
        (("sync.cuh", "load_relaxed_sys(record() + SC_RECORD_CLOCK)", "clock_ns()"),),
        (("ptx.py", "ld.relaxed.sys.global.u64 now, [{record}+{layout.RECORD_CLOCK}];", ""),),
        scenario="suspended",
    ),
    "expiry-not-recorded": Edit(
        _stands_for_all,
        (("sync.cuh", "if (fault == SC_FAULT_TIMEOUT)", "if (false)"),),
        (("sync.py", "fault == layout.FAULT_TIMEOUT", "fault == layout.FAULT_WRONG"),),
        scenario="absent",
    ),
    "root-ignored": Edit(
        _broadcasts,
        (("", "call.buffer(root)", "call.buffer(0)"),),
        (("", "sync.buffer(args, args.root)", "sync.buffer(args, 0)"),),
    ),
    "difference-ignored": Edit(_votes, (("", "_or(difference)", "_or(0)"),), (), scenario="outvoted"),
    "wrong-rank-agrees": Edit(_votes, (("", "!wrong);", "true);"),), (), scenario="outvoted"),
    "tests-counted": Edit(_votes, (("", "leave_uncounted(call, 1);", ""),), ()),
    "mismatch-ignored": Edit(
        _stands_for_all,
        (("sync.cuh", "if (ok() && difference)", "if (false)"),),
        (("ptx.py", "@again mov.u32 $0, {layout.FAULT_MISMATCH};", ""),),
        scenario="mismatched",
    ),
    "overlap-ignored": Edit(
        _stands_for_all,
        (("sync.cuh", "fault = SC_FAULT_OVERLAP;", "fault = 0;"),),
        (("sync.py", "layout.FAULT_OVERLAP", "0"),),
        scenario="overlapping",
    ),
    "poison-ignored": Edit(
        _stands_for_all,
        (("sync.cuh", "if (taken & SC_SEQUENCE_POISONED)", "if (false)"),),
        (("sync.py", "low & layout.SEQUENCE_POISONED != 0", "low & 0 != 0"),),
        scenario="poisoned",
    ),
    "siblings-not-acquired": Edit(  # so the NaN fill is not ordered after another block's output
        _stands_for_all, *_in_ptx("ld.acquire.gpu", "ld.relaxed.gpu"), scenario="frozen"
    ),
}
