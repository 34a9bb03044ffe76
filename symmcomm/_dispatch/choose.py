"""Chooses how to run a call. It reads only what all ranks share, so all choose alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .calls import ALGORITHMS, KERNEL_DTYPES, KERNEL_OPS, PUSH_DTYPES, Call, dtype_name
from .table import ANY_SIZE, Row, Table, default_kernels


@dataclass(frozen=True)
class Plan:
    """How a call would run. What `auto` chooses, and the wording of `reason`, may change between releases."""

    algorithm: str
    """`one_shot`, `two_shot`, `push_one_shot`, `push_two_shot` or `fallback`."""
    kernels: str | None
    """`triton`, `cuda` or `cpu`; `None` for the fallback."""
    reason: str
    """Why, in words."""


class Route(NamedTuple):
    algorithm: str
    kernels: str
    blocks: int = 0
    reason: str = ""

    @property
    def falls_back(self) -> bool:
        return self.algorithm == "fallback"

    def plan(self) -> Plan:
        return Plan(self.algorithm, None if self.falls_back else self.kernels, self.reason)


@dataclass(frozen=True)
class Policy:
    """A communicator's table and options."""

    world: int
    table: Table
    kernels: str = "auto"  # "cpu" on a CPU
    has_fallback: bool = True
    max_bytes: int | None = None
    push_one_shot_bytes: int = ANY_SIZE  # the most that fits the inbox
    declined: str | None = None  # why the kernels are off, if they are


def _obstacle(policy: Policy, algorithm: str, dtype: torch.dtype) -> str | None:
    """Why this algorithm cannot run a call that others can."""
    if algorithm.startswith("push") and policy.kernels == "cpu":
        return "the push algorithms run on GPUs only"
    if algorithm.startswith("push") and dtype not in PUSH_DTYPES:
        return f"the push algorithms take fp32, fp16 and bf16, not {dtype_name(dtype)}"
    if algorithm == "push_two_shot" and policy.kernels == "triton":
        return "it is written in CUDA only, and this communicator has kernels='triton'"
    return None


def _beyond_kernels(policy: Policy, call: Call) -> str | None:
    if policy.declined:
        return policy.declined
    if call.dtype not in KERNEL_DTYPES:
        return f"the kernels do not take {dtype_name(call.dtype)}"
    if call.op not in KERNEL_OPS:
        return f"the kernels do not take op '{call.op}'"
    return None


def _fallback(policy: Policy, reason: str) -> Route:
    if not policy.has_fallback:
        raise ValueError(f"this call needs a fallback, since {reason}, and the communicator has none")
    return Route("fallback", "", reason=reason)


def _route(policy: Policy, row: Row, reason: str) -> Route:
    return Route(
        row.algorithm, row.kernels if policy.kernels == "auto" else policy.kernels, row.blocks, reason
    )


def rows(policy: Policy, dtype: torch.dtype) -> list[Row]:
    """The rows that `auto` can reach for a dtype of the kernels, by rising size. The last takes any size."""
    limit = policy.max_bytes if policy.has_fallback else None
    reached: list[Row] = []
    for row in (*policy.table, Row(ANY_SIZE, "two_shot")):
        up_to = min(row.up_to, ANY_SIZE if limit is None else limit)
        if row.algorithm == "push_one_shot":
            up_to = min(up_to, policy.push_one_shot_bytes)
        if row.algorithm == "fallback" and (limit is not None or not policy.has_fallback):
            continue
        if not _obstacle(policy, row.algorithm, dtype) and (not reached or up_to > reached[-1].up_to):
            reached.append(Row(up_to, row.algorithm, row.kernels, row.blocks))
    return reached if reached[-1].up_to == ANY_SIZE else [*reached, Row(ANY_SIZE, "fallback")]


def _auto(policy: Policy, call: Call) -> Route:
    size, above = call.message_bytes(policy.world), 0
    for row in rows(policy, call.dtype):
        if size <= row.up_to:
            break
        above = row.up_to
    if row.algorithm == "fallback":
        limit = "the kernels' limit" if policy.max_bytes is None else "max_bytes"
        return _fallback(policy, f"the message is larger than {limit} ({above} bytes)")
    if call.collective in ("all_gather", "reduce_scatter"):
        return _route(policy, Row(row.up_to, "one_shot"), f"{call.collective} has one algorithm")
    span = f"above {above}" if row.up_to == ANY_SIZE else f"up to {row.up_to}"
    return _route(policy, row, f"the table's choice for messages {span} bytes at {policy.world} ranks")


def choose(policy: Policy, call: Call, algorithm: str = "auto") -> Route:
    """Raises `ValueError` if the call cannot run as asked."""
    if algorithm == "fallback":
        return _fallback(policy, "algorithm='fallback' was asked for")
    obstacle = _beyond_kernels(policy, call)
    if algorithm == "auto":
        return _fallback(policy, obstacle) if obstacle else _auto(policy, call)
    if algorithm not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {algorithm!r}: use 'auto' or one of {', '.join(ALGORITHMS)}")
    if obstacle := obstacle or _obstacle(policy, algorithm, call.dtype):
        raise ValueError(f"algorithm '{algorithm}' cannot serve this call: {obstacle}")
    row = Row(ANY_SIZE, algorithm, default_kernels(algorithm))
    return _route(policy, row, f"algorithm='{algorithm}' was asked for")


def common_routes(policy: Policy) -> list[tuple[torch.dtype, Route]]:
    """The kernels that `auto` can choose for the three common float types, each once."""
    return list(
        dict.fromkeys(
            (dtype, _route(policy, row, "")._replace(blocks=0))
            for dtype in PUSH_DTYPES
            for row in rows(policy, dtype)
            if row.algorithm != "fallback"
        )
    )
