"""Finds a call among those prepared, or plans and prepares it. It also keeps the statistics."""

import functools
import itertools
import struct
import weakref
from collections import Counter, defaultdict
from mmap import mmap
from typing import Any

import torch.distributed as dist

from .. import _C
from .._base.environment import log
from .._engines.interface import Engine, Prepared
from .._plan.algorithms import CHOICES
from .._plan.collectives import ALL_REDUCE, COLLECTIVES, Call
from .._plan.dtypes import OPS
from .._plan.planner import CallPlan, Policy, plan_call
from .._plan.signature import is_digested, signature, spell_size

BY_SIZE = 16  # added to a collective's code: only the buffers' sizes must fit, as in torch.distributed
_CAPACITY = 4096
_SCHEMA = struct.Struct("???B8s8s8s")


def _schemas() -> bytes:
    """Packs what the C table needs to know of each collective's tensors, by its code: see native.h."""
    packed = bytearray(2 * BY_SIZE * _SCHEMA.size)
    for each, extra in itertools.product(COLLECTIVES.values(), (0, BY_SIZE)):
        shapes, written = bytes(b.shape for b in each.buffers), bytes(b.written for b in each.buffers)
        like = bytes(each.index[b.like] if each.is_like_an_input(b) else 0xFF for b in each.buffers)
        fields = each.batched, extra, each.normalises, len(shapes), shapes, written, like
        _SCHEMA.pack_into(packed, (each.code + extra) * _SCHEMA.size, *fields)
    return bytes(packed)


_SCHEMAS = _schemas()
_OPS = OPS | {hash(getattr(dist.ReduceOp, name.upper())): code for name, code in OPS.items()}
_OP_TYPES = dist.ReduceOp.RedOpType, dist.ReduceOp


class CallCache:
    """Owns the C table. Its entries are lists that start with the prepared call: see call_table.c."""

    def __init__(
        self, executor: Any, queue: Any, control: mmap, policy: Policy, engine: Engine, rank: int
    ) -> None:
        self._policy, self._engine, self._rank = policy, engine, rank
        entry_for: Any = functools.lru_cache(_CAPACITY)(lambda key: [])
        member = -1 if engine.device.index is None else engine.device.index, rank, policy.world
        self.table = _C.CallTable(
            executor, queue, entry_for, control, member, _SCHEMAS, _OPS, _OP_TYPES, CHOICES
        )
        self._keys: weakref.WeakKeyDictionary[Prepared, tuple[float, ...]] = weakref.WeakKeyDictionary()
        # The calls and the bytes, by collective, by algorithm, and by why it falls back.
        self._tallies: dict[tuple[str, str, str], Any] = defaultdict(
            lambda: memoryview(bytearray(16)).cast("Q")
        )
        self.forwarded: dict[str, int] = {}  # this and the next are a backend's own counts
        self.forwarded_bytes: dict[str, int] = {}

    def _key(self, call: Call, algorithm: str) -> tuple[float, ...]:
        """Lists the numbers that C finds in the same call's arguments, in the same order."""
        codes = call.collective.code | OPS[call.op] << 8 | CHOICES.get(algorithm, 255) << 16
        sizes = () if call.collective.batched else (call.elements,)
        return (
            (codes, *map(id, call.dtypes or [call.dtype]), *sizes, *call.details)
            if call.collective.buffers
            else (codes,)
        )

    def find(self, call: Call, algorithm: str = "auto") -> Prepared:
        """Finds or prepares a call. Raises `ValueError` if it cannot run as asked."""
        entry = self.table.entry(self._key(call, algorithm))
        return entry[0] if entry else self._prepare(call, plan_call(self._policy, call, algorithm), algorithm)

    def pin(self, call: Call, plan: CallPlan) -> None:
        """Has the call run by this plan from now on; an all-reduce only when it names that algorithm."""
        self._prepare(call, plan, plan.algorithm.name if call.collective is ALL_REDUCE else "auto")

    def _prepare(self, call: Call, plan: CallPlan, algorithm: str) -> Prepared:
        prepared = self._engine.prepare(call, plan, signature(call, plan.algorithm))
        self._keys[prepared] = key = self._key(call, algorithm)
        self.table.entry(key)[:] = [prepared]
        return prepared

    def count(self, prepared: Prepared, is_complete: bool) -> None:
        """Counts a call that Python makes. If its launches are all there is to it, C makes the next."""
        call, plan, size = prepared.call, prepared.plan, prepared.call.message_bytes(self._policy.world)
        kind = call.collective.name, plan.algorithm.name, plan.reason if plan.falls_back else ""
        if plan.falls_back and kind not in self._tallies:
            log.info("rank %d: %s of %d bytes falls back, since %s", self._rank, kind[0], size, plan.reason)
        tally = self._tallies[kind]
        tally[0] += 1
        tally[1] += size
        if is_complete:
            self.table.entry(self._keys[prepared])[:] = prepared, prepared.launches, tally, size

    def spell_size(self, word: int) -> str | None:
        known = [each() for each in self._keys.keyrefs()] if is_digested(word) else []
        return next((spell_size(each.call) for each in known if each and each.signature == word), None)

    def stats(self) -> dict[str, dict[str, int]]:
        keys = "calls", "bytes", "fallbacks", "collectives", "collective_bytes"
        stats: dict[str, Counter[str]] = {key: Counter() for key in keys}
        for (collective, algorithm, reason), (calls, size) in list(self._tallies.items()):
            stats["calls"][algorithm] += calls
            stats["bytes"][algorithm] += size
            stats["collectives"][collective] += calls
            stats["collective_bytes"][collective] += size
            if reason:
                stats["fallbacks"][reason] += calls
        forwarded = {"forwarded": self.forwarded, "forwarded_bytes": self.forwarded_bytes}
        return {key: dict(counts) for key, counts in (stats | forwarded).items()}
