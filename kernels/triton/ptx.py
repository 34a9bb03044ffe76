"""All inline PTX, the only spin loop among it.

Every tensor in these kernels has one element per thread, a *lane*, and a 16-byte *vector* is a tuple of
four 32-bit words. So each lane waits on its own, with no block sync or shared memory in a spin, and no
word is ever loaded by two warps. Addresses are 64-bit integers. The operands of an asm are numbered
outputs first.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from .. import layout

Vector: TypeAlias = tl.tuple
# What ends a wait: the control block, this rank's record, and the call's timeout.
Limits: TypeAlias = tl.tuple


@triton.constexpr_function
def _spin(poll: str, give_up: str, missing: str = "") -> str:
    """Repeats `poll` until it sets `ready`, or `give_up` puts a fault in $0. `missing` then adds to that."""
    return f"""
        .reg .pred ready, again;
        .reg .b32 polls, rest;
        .reg .b64 word, start, checked, now, waited;
        mov.u32 polls, 0;
        mov.u64 start, 0;
        mov.u64 checked, 0;
        POLL:
        {poll}
        @ready bra READY;
        add.u32 polls, polls, 1;
        and.b32 rest, polls, {layout.POLLS_PER_CHECK - 1};
        setp.ne.u32 again, rest, 0;
        @again bra POLL;
        mov.u64 now, %globaltimer;
        setp.eq.u64 again, checked, 0;
        @again mov.u64 checked, now;
        sub.u64 waited, now, checked;
        setp.lt.u64 again, waited, {layout.PATIENCE_NS};
        @again bra POLL;
        mov.u64 checked, now;
        {give_up}
        GAVE_UP:
        {missing}
        bra DONE;
        READY:"""


@triton.constexpr_function
def _time_out(limit: str) -> str:
    return f"""
        setp.eq.u64 again, start, 0;
        @again mov.u64 start, now;
        sub.u64 waited, now, start;
        setp.le.u64 again, waited, {limit};
        @again bra POLL;
        mov.u32 $0, {layout.FAULT_TIMEOUT};"""


@triton.constexpr_function
def _give_up_on_peers(control: str, record: str, timeout_ns: str) -> str:
    """The deadline runs by the host's clock, so time for which the job is suspended is no peer's fault."""
    return f"""
        ld.relaxed.sys.global.u64 word, [{control}+{layout.CONTROL_ABORT}];
        setp.ne.u64 again, word, 0;
        @again mov.u32 $0, {layout.FAULT_STOPPED};
        @again bra GAVE_UP;
        ld.relaxed.sys.global.u64 now, [{record}+{layout.RECORD_CLOCK}];
        mov.u64 word, {timeout_ns};
        setp.eq.u64 again, word, 0;
        @again ld.relaxed.sys.global.u64 word, [{record}+{layout.RECORD_TIMEOUT}];
        add.u64 word, word, {layout.CLOCK_STEP_NS};
        {_time_out("word")}"""


def _wait_for_peer(poll: str, then: str = "") -> str:
    """$0 status; $1 status before, $2 active, $3 address, $4 wanted, $5 peer, and from $6 the limits."""
    missing = f"shl.b32 rest, {1 << layout.MISSING_SHIFT}, $5; or.b32 $0, $0, rest;"
    spin = _spin(poll, _give_up_on_peers("$6", "$7", "$8"), missing)
    return f"{{ mov.u32 $0, $1; @!$2 bra DONE; {spin} {then} DONE: }}"


_AWAIT_FLAG = tl.constexpr(
    _wait_for_peer("ld.acquire.sys.global.u64 word, [$3]; setp.ge.u64 ready, word, $4;")
)
_AWAIT_SIGNATURE = tl.constexpr(
    _wait_for_peer(
        f"""ld.relaxed.sys.global.u64 word, [$3];
        xor.b64 word, word, $4;
        and.b64 now, word, {(1 << layout.TAG_BITS) - 1};
        setp.eq.u64 ready, now, 0;""",
        then=f"setp.ne.u64 again, word, 0; @again mov.u32 $0, {layout.FAULT_MISMATCH};",
    )
)
_AWAIT_SIBLINGS = tl.constexpr(
    "{ @!$1 bra DONE;"
    + _spin(
        f"""ld.acquire.gpu.global.u64 word, [$2];
        and.b64 word, word, {layout.SEQUENCE_BUSY};
        setp.eq.u64 ready, word, 0;""",
        _time_out(str(layout.SIBLING_WAIT_NS)),
    )
    + " DONE: }"
)


@triton.constexpr_function
def _receive(world: int) -> str:
    """$0 status, then four words per rank; then status before, active, own rank, four own words, the
    limits, and an address per rank."""
    before, active, rank, *own, control, record, timeout_ns = (f"${1 + 4 * world + i}" for i in range(10))
    start, poll, missing, restore = [], [], [], []
    for peer in range(world):
        words = [f"${1 + 4 * peer + i}" for i in range(4)]
        address = f"[${11 + 4 * world + peer}]"
        start += [f"setp.ne.u32 remote{peer}, {rank}, {peer};"]
        start += [f"mov.b32 {word}, {value};" for word, value in zip(words, own, strict=True)]
        poll += [f"@remote{peer} ld.relaxed.sys.global.v4.u32 {{{', '.join(words)}}}, {address};"]
        for word in words:
            missing += [f"setp.eq.u32 again, {word}, marker;"]
            missing += [f"@again or.b32 $0, $0, {1 << layout.MISSING_SHIFT + peer};"]
        restore += [
            f"@remote{peer} st.relaxed.sys.global.v4.u32 {address}, {{marker, marker, marker, marker}};"
        ]
    poll += ["max.u32 rest, $1, $2;", *(f"max.u32 rest, rest, ${i};" for i in range(3, 1 + 4 * world))]
    poll += ["setp.ne.u32 ready, rest, marker;"]
    spin = _spin("\n".join(poll), _give_up_on_peers(control, record, timeout_ns), "\n".join(missing))
    declare = f"{{ .reg .pred remote<{world}>; .reg .b32 marker; mov.u32 marker, {layout.MARKER};"
    return "\n".join(
        [declare, f"mov.u32 $0, {before};", *start, f"@!{active} bra DONE;", spin, *restore, "DONE: }"]
    )


@triton.constexpr_function
def _receive_constraints(world: int) -> str:
    return ",".join(["=r"] * (1 + 4 * world) + list("rbrrrrrlll") + ["l"] * world)


@triton.constexpr_function
def _words(count: int) -> object:
    return (tl.uint32,) * count


@triton.jit
def _effect(asm: tl.constexpr, constraints: tl.constexpr, operands: tl.tuple) -> tl.tensor:
    """An asm that stays where it is written. Triton wants an output, $0, even where there is none."""
    return tl.inline_asm_elementwise(asm, constraints, operands, tl.uint32, is_pure=False, pack=1)


@triton.jit
def warp() -> tl.tensor:
    """This warp's index, as a scalar, so that a warp with nothing to do can branch around the work.

    No block sync may depend on it. Each use reads it afresh, which keeps the compiler from merging two
    such branches and with them copies of a block sync that lies between.
    """
    return _effect("mov.u32 $0, %tid.x; shr.u32 $0, $0, 5;", "=r", ()).to(tl.int32)


@triton.jit
def await_flag(
    status: tl.tensor, active: tl.tensor, address: tl.tensor, wanted: tl.tensor, peer: tl.tensor,
    limits: Limits,
) -> tl.tensor:  # fmt: skip
    """Acquires at system scope until the flag reaches `wanted`. Returns the new status."""
    return _effect(_AWAIT_FLAG, "=r,r,b,l,l,r,l,l,l", (status, active, address, wanted, peer) + limits)


@triton.jit
def await_signature(
    status: tl.tensor, active: tl.tensor, address: tl.tensor, wanted: tl.tensor, peer: tl.tensor,
    limits: Limits,
) -> tl.tensor:  # fmt: skip
    """Waits for a signature with the tag of `wanted`, and compares the rest. Returns the new status."""
    return _effect(_AWAIT_SIGNATURE, "=r,r,b,l,l,r,l,l,l", (status, active, address, wanted, peer) + limits)


@triton.jit
def await_siblings(sequence: tl.tensor, active: tl.tensor) -> None:
    """Waits a short while for the other blocks of this grid to leave."""
    _effect(_AWAIT_SIBLINGS, "=r,b,l", (active, sequence))


@triton.jit
def receive(
    status: tl.tensor, active: tl.tensor, addresses: tl.tuple, rank: tl.tensor, own: Vector,
    limits: Limits,
) -> tl.tuple:  # fmt: skip
    """Polls every peer's vector until no word is the marker, then puts the marker back.

    Returns the new status and one vector per rank, with `own` in this rank's place.
    """
    WORLD: tl.constexpr = len(addresses)
    operands = (status, active, rank, own[0], own[1], own[2], own[3]) + limits + addresses
    out = tl.inline_asm_elementwise(
        _receive(WORLD), _receive_constraints(WORLD), operands, _words(1 + 4 * WORLD), is_pure=False, pack=1
    )
    vectors: tl.tuple = ()
    for peer in tl.static_range(WORLD):
        vectors = vectors + ((out[4 * peer + 1], out[4 * peer + 2], out[4 * peer + 3], out[4 * peer + 4]),)
    return out[0], vectors


@triton.jit
def wait_for_previous_kernel() -> None:
    """Programmatic dependent launch, sm_90 and later. No global access may come before it."""
    _effect("griddepcontrol.wait;", "=r", ())


@triton.jit
def admit_next_kernel(ARCH: tl.constexpr) -> None:
    """Only once the peers have been heard from; cuda/ptx.cuh says why."""
    if ARCH >= 90:
        _effect("griddepcontrol.launch_dependents;", "=r", ())


_SYNC_BLOCK = tl.constexpr(
    f"""{{ .reg .pred stopped, any;
    setp.ne.u32 stopped, $1, 0;
    bar.red.or.pred any, 0, stopped;
    selp.b32 $0, {layout.FAULT_POISONED}, 0, any;
    @stopped mov.u32 $0, $1; }}"""
)


@triton.jit
def sync_block(status: tl.tensor) -> tl.tensor:
    """A block sync after which every lane has stopped if any had."""
    return _effect(_SYNC_BLOCK, "=r,r", (status,))


@triton.jit
def any_in_block(status: tl.tensor) -> tl.tensor:
    """A block sync that says, as a scalar, whether any lane has stopped. Once per kernel.

    The answer passes from one asm to the next in a named register, because Triton's own way from lanes
    to a scalar, a reduction, takes two more block syncs and a trip through shared memory.
    """
    _effect(
        ".reg .pred any_stopped; setp.ne.u32 any_stopped, $1, 0;"
        " bar.red.or.pred any_stopped, 0, any_stopped;",
        "=r,r",
        (status,),
    )
    return _effect("selp.b32 $0, 1, 0, any_stopped;", "=r", ()) != 0


@triton.jit
def store_relaxed_sys(address: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    _effect("@$3 st.relaxed.sys.global.u64 [$1], $2;", "=r,l,l,b", (address, value, mask))


@triton.jit
def store_one_relaxed_sys(address: tl.tensor, wanted: tl.tensor) -> None:
    """`wanted` is an integer: LLVM packs eight masks into a byte, for which it reserves a stack frame."""
    asm: tl.constexpr = "{ .reg .pred on; setp.ne.u32 on, $2, 0; @on st.relaxed.sys.global.u64 [$1], 1; }"
    _effect(asm, "=r,l,r", (address, wanted))


@triton.jit
def store_release_sys(address: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    _effect("@$3 st.release.sys.global.u64 [$1], $2;", "=r,l,l,b", (address, value, mask))


@triton.jit
def store_pair_relaxed_sys(address: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> None:
    _effect("@$4 st.relaxed.sys.global.v2.u64 [$1], {$2, $3};", "=r,l,l,l,b", (address, first, second, mask))


@triton.jit
def store_narrow_relaxed_gpu(
    address: tl.tensor, value: tl.tensor, mask: tl.tensor, UNIT: tl.constexpr
) -> None:
    """The low `UNIT` bytes of `value`."""
    asm: tl.constexpr = (
        "@$3 st.relaxed.gpu.global.u8 [$1], $2;" if UNIT == 1 else "@$3 st.relaxed.gpu.global.u16 [$1], $2;"
    )
    _effect(asm, "=r,l,h,b", (address, tl.cast(value, tl.uint16), mask))


@triton.jit
def decrement_relaxed_gpu(address: tl.tensor, mask: tl.tensor) -> None:
    _effect("@$2 red.relaxed.gpu.global.add.u64 [$1], -1;", "=r,l,b", (address, mask))


@triton.jit
def decrement_release_gpu(address: tl.tensor, mask: tl.tensor) -> None:
    _effect("@$2 red.release.gpu.global.add.u64 [$1], -1;", "=r,l,b", (address, mask))


@triton.jit
def load_vector(address: tl.tensor, mask: tl.tensor) -> Vector:
    """Masked lanes get unspecified words."""
    asm: tl.constexpr = "@$5 ld.global.v4.u32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(
        asm, "=r,=r,=r,=r,l,b", (address, mask), _words(4), is_pure=False, pack=1
    )


@triton.jit
def store_vector(address: tl.tensor, vector: Vector, mask: tl.tensor) -> None:
    _effect("@$2 st.global.v4.u32 [$1], {$3, $4, $5, $6};", "=r,l,b,r,r,r,r", (address, mask) + vector)


@triton.jit
def store_vector_relaxed_sys(address: tl.tensor, vector: Vector, mask: tl.tensor) -> None:
    asm: tl.constexpr = "@$2 st.relaxed.sys.global.v4.u32 [$1], {$3, $4, $5, $6};"
    _effect(asm, "=r,l,b,r,r,r,r", (address, mask) + vector)


@triton.constexpr_function
def _whole_or_piecemeal(address: str, left: str, mask: str, whole: str, piecemeal: dict[int, str]) -> str:
    """One 16-byte access where the address is aligned and 16 bytes are `left`, else one at each offset."""
    pieces = (f"setp.gt.s32 fits, {left}, {offset}; {access}" for offset, access in piecemeal.items())
    return f"""{{ .reg .pred fits; .reg .b32 rest;
        @!{mask} bra DONE;
        cvt.u32.u64 rest, {address};
        and.b32 rest, rest, {layout.VECTOR_BYTES - 1};
        setp.eq.u32 fits, rest, 0;
        setp.ge.and.s32 fits, {left}, {layout.VECTOR_BYTES}, fits;
        @!fits bra EDGE;
        {whole}
        bra DONE;
        EDGE: {" ".join(pieces)}
        DONE: }}"""


@triton.constexpr_function
def _load_up_to(unit: int) -> str:
    def piece(offset: int) -> str:
        word, shift = f"${offset // 4}", 8 * (offset % 4)
        merge = f"bfi.b32 {word}, rest, {word}, {shift}, {8 * unit};" if shift else f"mov.b32 {word}, rest;"
        return f"mov.b32 rest, 0; @fits ld.global.u{8 * unit} rest, [$4+{offset}]; {merge}"

    pieces = {offset: piece(offset) for offset in range(0, layout.VECTOR_BYTES, unit)}
    return _whole_or_piecemeal("$4", "$5", "$6", "ld.global.v4.u32 {$0, $1, $2, $3}, [$4];", pieces)


@triton.constexpr_function
def _store_up_to(unit: int) -> str:
    pieces = {
        offset: f"shr.b32 rest, ${4 + offset // 4}, {8 * (offset % 4)};"
        f" @fits st.global.u{8 * unit} [$1+{offset}], rest;"
        for offset in range(0, layout.VECTOR_BYTES, unit)
    }
    return _whole_or_piecemeal("$1", "$2", "$3", "st.global.v4.u32 [$1], {$4, $5, $6, $7};", pieces)


@triton.jit
def load_up_to(address: tl.tensor, left: tl.tensor, mask: tl.tensor, UNIT: tl.constexpr) -> Vector:
    """A vector at any multiple of `UNIT`. Bytes from `left` on read as zero.

    A masked `tl.load` cannot be 16 bytes wide unless size and alignment are known at compile time.
    """
    operands = (address, left, mask)
    return tl.inline_asm_elementwise(
        _load_up_to(UNIT), "=r,=r,=r,=r,l,r,b", operands, _words(4), is_pure=False, pack=1
    )


@triton.jit
def store_up_to(
    address: tl.tensor, left: tl.tensor, vector: Vector, mask: tl.tensor, UNIT: tl.constexpr
) -> None:
    _effect(_store_up_to(UNIT), "=r,l,r,b,r,r,r,r", (address, left, mask) + vector)


@triton.jit
def round_pair(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two fp32 values as one word of fp16 or bf16, rounded to nearest even."""
    asm: tl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $2, $1;" if DTYPE == tl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    )
    return tl.inline_asm_elementwise(asm, "=r,f,f", (low, high), tl.uint32, is_pure=True, pack=1)
