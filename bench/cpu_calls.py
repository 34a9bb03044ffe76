"""Times each way in on two CPU ranks at 1 KiB, as a multiple of `comm.all_reduce`. The peer is always there.

python -m bench.cpu_calls
"""

import sys

import torch

import symmcomm
from bench.ratios import PLAIN, Row, backend_rows, microseconds, report
from symmcomm._cli.team import Placement, Team, run_team
from symmcomm._cli.timing import own_core

CALLS, ROUNDS, FLOATS = 50, 600, 256
ROWS = {
    PLAIN: Row("comm.all_reduce(x)"),
    "symmcomm.all_reduce": Row("symmcomm.all_reduce(x)"),
    "comm.all_gather(x, out=y)": Row("comm.all_gather(x, out=both)", 1.5),
    "comm.reduce_scatter(x, out=y)": Row("comm.reduce_scatter(x, out=half)", 1.5),
    "comm.broadcast": Row("comm.broadcast(x, 0)"),
    "comm.barrier": Row("comm.barrier()"),
    "async_op=True and wait": Row("comm.all_reduce(x, async_op=True).wait()", 4),
}


def run(team: Team) -> bool:
    rows, names = backend_rows(team.device)
    # The limits on these are for the host's work. Here each call also waits out PyTorch's jitter on the peer.
    rows = {name: row._replace(limit=None) for name, row in rows.items()}
    rows, x = ROWS | rows, torch.zeros(FLOATS)
    names |= {"symmcomm": symmcomm, "comm": symmcomm.Communicator(device="cpu"), "x": x}
    names |= {"both": torch.zeros(2 * FLOATS), "half": torch.zeros(FLOATS // 2)}
    microseconds(rows, names, CALLS, 1)
    with own_core(team):
        # Ranks drift apart in the rows that send nothing, and the next row must not pay for that.
        times = microseconds(rows, names, CALLS, ROUNDS, before="comm.barrier(); comm.barrier()")
    return bool(team.rank) or report("Time per call on 2 CPU ranks, 1 KiB of fp32", rows, times)


if __name__ == "__main__":
    sys.exit(int(not run_team(Placement("cpu", 2, 0), run)))
