"""Times statements in turns, and judges each as a multiple of another in the same run."""

import statistics
import timeit
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

PLAIN = "comm.all_reduce"
TURNS = 2  # that each row has in a round


class Row(NamedTuple):
    statement: str
    limit: float | None = None
    beyond: str | None = None  # the row whose time is taken off first
    unit: str = PLAIN  # the row that it is a multiple of
    calls: int = 1  # collectives in the statement


class _Done(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class _NullBackend(c10d.Backend):
    def allreduce(self, tensors: Any, opts: Any) -> dist.Work | None:  # type: ignore[override]
        return _Done() if opts.asyncOp else None


_kept: list[_NullBackend] = []


def backend_rows(device: torch.device) -> tuple[dict[str, Row], dict[str, Any]]:
    """`torch.distributed` over our backend, and over one that does nothing. Every rank must call this."""

    def create(store: dist.Store, rank: int, world: int, timeout: Any) -> _NullBackend:
        _kept.append(_NullBackend(rank, world))
        return _kept[-1]

    if torch.__version__ < (2, 14):  # Python cannot subclass its backends
        return {}, {}
    dist.Backend.register_backend("null", create, devices=[device.type])
    null, with_work = "a Python backend that does nothing", "the same, with a Work"
    rows = {
        null: Row("dist.all_reduce(x, group=null)", calls=0),
        "dist.all_reduce, beyond that": Row("dist.all_reduce(x, group=ours)", 3, null),
        with_work: Row("dist.all_reduce(x, group=null, async_op=True).wait()", calls=0),
        "dist.all_reduce and wait, beyond that": Row(
            "dist.all_reduce(x, group=ours, async_op=True).wait()", 16, with_work
        ),
    }
    return rows, {
        "dist": dist,
        "null": dist.new_group(backend="null"),
        "ours": dist.new_group(backend="symmcomm"),
    }


def microseconds(
    rows: Mapping[str, Row], names: dict[str, Any], calls: int, rounds: int, before: str = "pass"
) -> dict[str, float]:
    """A round is far shorter than a time slice, so drift reaches all rows alike and the median is not
    preempted. An untimed turn comes first, or each row would pay for what the row before it left cached."""
    timers = {name: timeit.Timer(row.statement, before, globals=names) for name, row in rows.items()}
    times = [{name: timer.repeat(TURNS, calls)[-1] for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) * 1e6 / calls for name in timers}


def report(title: str, rows: Mapping[str, Row], times: Mapping[str, float]) -> bool:
    """Prints the table. Returns whether every limit was met."""
    print(title)
    all_met = True
    for name, row in rows.items():
        time = times[name] - (times[row.beyond] if row.beyond else 0)
        ratio = time / times[row.unit]
        met = row.limit is None or ratio <= row.limit
        verdict = f"  (at most {row.limit}x: {'met' if met else 'MISSED'})" if row.limit else ""
        print(f"  {name:<44}{time:7.2f} us {ratio:6.2f}x {row.unit:<15}{verdict}".rstrip(), flush=True)
        all_met &= met
    return all_met
