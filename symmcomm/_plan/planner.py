"""Chooses how to run a call. It reads only what all ranks share, so all choose alike."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..kernels import layout
from .algorithms import (
    ALGORITHMS,
    BATCH_LANGUAGES,
    FALLBACK,
    LOCAL_RMSNORM,
    MAX_FUSED_HIDDEN,
    PUSH_ONE_SHOT,
    PUSH_RMSNORM,
    TWO_SHOT,
    Algorithm,
)
from .collectives import Call
from .defaults import ANY_SIZE, Row, Table
from .dtypes import KERNEL_DTYPES, KERNEL_OPS, dtype_name


@dataclass(frozen=True)
class Plan:
    """How a call would run. What `auto` chooses, and the wording of `reason`, may change between releases."""

    algorithm: str
    """`one_shot`, `two_shot`, `push_one_shot`, `push_two_shot` or `fallback`."""
    kernels: str | None
    """`triton`, `cuda` or `cpu`; `None` for the fallback."""
    reason: str
    """Why, in words."""


class CallPlan(NamedTuple):
    algorithm: Algorithm
    kernels: str
    blocks: int = 0
    reason: str = ""
    packed: bool = False  # a batch goes as one copy of all its tensors
    norm: str | None = None  # what normalises the sum afterwards: "kernel" or "torch"

    @property
    def falls_back(self) -> bool:
        return self.algorithm == FALLBACK  # a plan may have come from another process

    def public(self) -> Plan:
        return Plan(self.algorithm.name, None if self.falls_back else self.kernels, self.reason)


@dataclass(frozen=True)
class Policy:
    """A communicator's table and options."""

    world: int
    table: Table
    kernels: str = "auto"  # "cpu" on a CPU
    has_fallback: bool = True
    max_bytes: int | None = None
    region_bytes: int = ANY_SIZE  # of a GPU's workspace
    declined: str | None = None  # why the kernels are off, if they are

    def capacity(self, algorithm: Algorithm) -> int:
        return algorithm.capacity(self.region_bytes, self.world)

    def language(self, preferred: str) -> str:
        return preferred if self.kernels == "auto" else self.kernels


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _obstacle(policy: Policy, algorithm: Algorithm, dtype: torch.dtype) -> str | None:
    """Why this algorithm cannot run a call that others can."""
    if policy.language(algorithm.languages[0]) not in algorithm.languages:
        if policy.kernels == "cpu":
            return "it runs on GPUs only"
        written = " and ".join(algorithm.languages)
        return f"it is written in {written} only, and this communicator has kernels='{policy.kernels}'"
    if not algorithm.takes(dtype):
        return f"it takes {', '.join(map(dtype_name, algorithm.dtypes or ()))}, not {dtype_name(dtype)}"
    return None


def _beyond_kernels(policy: Policy, call: Call) -> str | None:
    if policy.declined:
        return policy.declined
    if not call.collective.algorithms:
        return "the kernels take only dense tensors"
    if not any(algorithm.takes(call.dtype) for algorithm in call.collective.algorithms):
        return f"the kernels do not take {dtype_name(call.dtype)}"
    if call.op not in KERNEL_OPS:
        return f"the kernels do not take op '{call.op}'"
    return None


def _fallback(policy: Policy, reason: str) -> CallPlan:
    if not policy.has_fallback:
        raise ValueError(f"this call needs a fallback, since {reason}, and the communicator has none")
    return CallPlan(FALLBACK, policy.language(FALLBACK.languages[0]), reason=reason)


def rows(policy: Policy, dtype: torch.dtype) -> list[Row]:
    """The rows that `auto` can reach for a dtype of the kernels, by rising size. The last takes any size."""
    limit = policy.max_bytes if policy.has_fallback else None
    reached: list[Row] = []
    for row in (*policy.table, Row(ANY_SIZE, TWO_SHOT.name)):
        algorithm, up_to = ALGORITHMS[row.algorithm], min(row.up_to, ANY_SIZE if limit is None else limit)
        if not algorithm.chunks_well:
            up_to = min(up_to, policy.capacity(algorithm))
        if algorithm is FALLBACK and (limit is not None or not policy.has_fallback):
            continue
        if not _obstacle(policy, algorithm, dtype) and (not reached or up_to > reached[-1].up_to):
            reached.append(Row(up_to, row.algorithm, policy.language(row.kernels), row.blocks))
    return reached if reached[-1].up_to == ANY_SIZE else [*reached, Row(ANY_SIZE, FALLBACK.name)]


def _auto(policy: Policy, call: Call) -> CallPlan:
    collective, size, above = call.collective, call.message_bytes(policy.world), 0
    for row in rows(policy, call.dtype if call.dtype in KERNEL_DTYPES else torch.int32):
        if size <= row.up_to:
            break
        above = row.up_to
    by_default = policy.max_bytes is None
    if ALGORITHMS[row.algorithm] is FALLBACK:
        limit = "the kernels' limit" if by_default else "max_bytes"
        return _fallback(policy, f"the message is larger than {limit} ({above} bytes)")
    if (
        by_default
        and policy.has_fallback
        and policy.kernels != "cpu"
        and size > (collective.gpu_bytes or size)
    ):
        return _fallback(
            policy, f"the message is larger than the kernels' limit ({collective.gpu_bytes} bytes)"
        )
    if len(collective.algorithms) == 1:
        (only,) = collective.algorithms
        return CallPlan(
            only, policy.language(only.languages[0]), reason=f"{collective.name} has one algorithm"
        )
    named = (each for each in collective.algorithms if each.name == row.algorithm)
    span = f"above {above}" if row.up_to == ANY_SIZE else f"up to {row.up_to}"
    reason = f"the table's choice for messages {span} bytes at {policy.world} ranks"
    return CallPlan(next(named, collective.algorithms[0]), row.kernels, row.blocks, reason)


def _choose(policy: Policy, call: Call, name: str) -> CallPlan:
    obstacle = _beyond_kernels(policy, call)
    if name == "auto":
        return _fallback(policy, obstacle) if obstacle else _auto(policy, call)
    if name not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {name!r}: use 'auto' or one of {', '.join(ALGORITHMS)}")
    if (algorithm := ALGORITHMS[name]) is FALLBACK:
        return _fallback(policy, "algorithm='fallback' was asked for")
    if obstacle := obstacle or _obstacle(policy, algorithm, call.dtype):
        raise ValueError(f"algorithm '{name}' cannot serve this call: {obstacle}")
    return CallPlan(
        algorithm, policy.language(algorithm.languages[0]), reason=f"algorithm='{name}' was asked for"
    )


def _with_batch(policy: Policy, call: Call, plan: CallPlan) -> CallPlan:
    language = policy.language(BATCH_LANGUAGES[0])
    padded = sum(round_up(size, layout.VECTOR_BYTES) for size in call.part_bytes())
    fits = len(call.details) <= layout.MAX_SEGMENTS and padded <= policy.capacity(plan.algorithm)
    if fits and language in BATCH_LANGUAGES and not plan.falls_back:
        return plan._replace(kernels=language)
    return plan._replace(packed=True, reason=f"{plan.reason}; the tensors are packed into one first")


def _with_norm(policy: Policy, call: Call, plan: CallPlan) -> CallPlan:
    hidden = int(call.detail("hidden"))
    in_range = call.elements and hidden <= MAX_FUSED_HIDDEN
    if policy.declined or not in_range or _obstacle(policy, LOCAL_RMSNORM, call.dtype):
        return plan._replace(norm="torch", reason=f"{plan.reason}; PyTorch's ops then normalise")
    padded = call.elements // hidden * round_up(hidden * call.dtype.itemsize, layout.VECTOR_BYTES)
    if plan.algorithm is PUSH_ONE_SHOT and padded <= policy.capacity(PUSH_RMSNORM):
        return CallPlan(PUSH_RMSNORM, PUSH_RMSNORM.languages[0], reason=f"{plan.reason}; it normalises too")
    return plan._replace(norm="kernel", reason=f"{plan.reason}; a second kernel then normalises")


def plan_call(policy: Policy, call: Call, algorithm: str = "auto") -> CallPlan:
    """Raises `ValueError` if the call cannot run as asked."""
    plan = _choose(policy, call, algorithm)
    if not call.elements:  # only the handshake runs
        plan = plan._replace(kernels=policy.language(FALLBACK.languages[0]))
    if call.collective.batched:
        return _with_batch(policy, call, plan)
    return _with_norm(policy, call, plan) if call.collective.normalises else plan
