"""What a caller asked for, and the 64-bit signature by which ranks compare it."""

from typing import NamedTuple

import torch

from ..kernels import layout

COLLECTIVES = {
    "all_reduce": layout.ALL_REDUCE,
    "all_gather": layout.ALL_GATHER,
    "reduce_scatter": layout.REDUCE_SCATTER,
    "all_reduce_rmsnorm": layout.ALL_REDUCE_RMSNORM,
    "all_reduce_coalesced": layout.ALL_REDUCE_COALESCED,
}
ALGORITHMS = {
    "fallback": layout.HANDSHAKE,
    "one_shot": layout.ONE_SHOT,
    "two_shot": layout.TWO_SHOT,
    "push_one_shot": layout.PUSH_ONE_SHOT,
    "push_two_shot": layout.PUSH_TWO_SHOT,
}
KERNEL_OPS = {"sum": layout.SUM, "avg": layout.AVG, "max": layout.MAX, "min": layout.MIN}
KERNEL_DTYPES = {
    torch.float32: layout.FLOAT32,
    torch.float16: layout.FLOAT16,
    torch.bfloat16: layout.BFLOAT16,
    torch.float64: layout.FLOAT64,
    torch.int32: layout.INT32,
    torch.int64: layout.INT64,
}
PUSH_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Ops and dtypes that only the fallback serves still get a code, so that ranks can compare them.
OPS = KERNEL_OPS | {
    op: code for code, op in enumerate(("product", "band", "bor", "bxor", "premul_sum"), len(KERNEL_OPS))
}
_OTHER_DTYPES = "bool uint8 int8 int16 uint16 uint32 uint64 complex32 complex64 complex128"
_OTHER_DTYPES += " float8_e4m3fn float8_e5m2"
_DTYPES = KERNEL_DTYPES | {
    getattr(torch, name): code for code, name in enumerate(_OTHER_DTYPES.split(), len(KERNEL_DTYPES))
}
_SHORT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}

MAX_FUSED_HIDDEN = 16384
_HIDDEN_BITS = MAX_FUSED_HIDDEN.bit_length()


class Call(NamedTuple):
    collective: str
    dtype: torch.dtype
    elements: int  # of one rank's piece: the input of all_gather, the output of reduce_scatter
    op: str = "sum"
    detail: int = 0  # RMSNorm: the hidden size. A batch: a digest of its tensors' sizes.

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def message_bytes(self, world: int) -> int:
        return self.bytes * (world if self.collective in ("all_gather", "reduce_scatter") else 1)

    def signature(self, algorithm: str) -> int:
        count = self.elements
        if self.collective == "all_reduce_rmsnorm":
            count = self.elements // self.detail << _HIDDEN_BITS | self.detail
        elif self.collective == "all_reduce_coalesced":
            count = self.detail
        return (
            COLLECTIVES[self.collective] << layout.COLLECTIVE_SHIFT
            | ALGORITHMS[algorithm] << layout.ALGORITHM_SHIFT
            | OPS[self.op] << layout.OP_SHIFT
            | _DTYPES.get(self.dtype, len(_DTYPES)) << layout.DTYPE_SHIFT
            | count << layout.COUNT_SHIFT
        ) % 2**64


def dtype_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


class Description(NamedTuple):
    """A signature in words."""

    collective: str
    data: str
    how: str

    def __str__(self) -> str:
        return f"{self.collective} ({self.data}, {self.how})"


def describe(signature: int) -> Description:
    def name(codes: dict[str, int], shift: int, next_shift: int) -> str:
        code = signature % (1 << next_shift) >> shift
        return next((name for name, known in codes.items() if known == code), "other")

    collective = name(COLLECTIVES, layout.COLLECTIVE_SHIFT, layout.ALGORITHM_SHIFT)
    algorithm = name(ALGORITHMS, layout.ALGORITHM_SHIFT, layout.OP_SHIFT)
    op = name(OPS, layout.OP_SHIFT, layout.DTYPE_SHIFT)
    dtype = name(
        {dtype_name(dtype): code for dtype, code in _DTYPES.items()}, layout.DTYPE_SHIFT, layout.COUNT_SHIFT
    )
    count = signature >> layout.COUNT_SHIFT
    size = {
        "all_reduce_rmsnorm": f"{count >> _HIDDEN_BITS} rows of {count % (1 << _HIDDEN_BITS)}",
        "all_reduce_coalesced": f"sizes with digest {count:08x}",
    }.get(collective, f"{count} element{'' if count == 1 else 's'}")
    return Description(
        collective, f"{dtype}, {size}", algorithm if collective == "all_gather" else f"{op}, {algorithm}"
    )
