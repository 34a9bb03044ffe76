"""Runs functions in forked children, none of which outlives this process.

Forking saves each rank the seconds that importing torch takes. The parent must never touch CUDA.
"""

import contextlib
import ctypes
import math
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn, TypeVar

from .._base.causes import Cause, cause_of
from .._base.environment import log
from .._base.words import name_ranks
from .errors import CommandError

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_ECHO_S = 0.3  # one rank's failure makes the others fail too, and they may report first


class ChildError(CommandError):
    """Children died, raised or were stuck."""

    def __init__(self, ranks: Sequence[int], fate: str, cause: Cause = Cause.OTHER) -> None:
        super().__init__(f"{name_ranks(ranks)} {fate}")
        self.fate, self.cause = fate, cause


def summarize(error: BaseException) -> str:
    log.debug("the traceback follows", exc_info=error)
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def _serve(function: Callable[[], object], reply: Connection, parent: int) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent acts on it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            outcome: tuple[Any, Any]
            try:
                outcome = (function(), None)
            except (CommandError, BrokenPipeError) as error:
                outcome = (None, error)
            except Exception as error:
                outcome = (None, (f"failed with {summarize(error)}", cause_of(error)))
            reply.send_bytes(pickle.dumps(outcome))
    finally:
        os._exit(0)  # an orderly shutdown of NCCL or Gloo could wait for a peer that is gone


def _death(pid: int) -> str:
    status = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert status
    if status.si_code == os.CLD_EXITED:
        return f"exited with status {status.si_status}"
    return f"was killed by signal {status.si_status} ({signal.strsignal(status.si_status)})"


def _collect(pids: Sequence[int], replies: Sequence[Connection], seconds: float) -> list[Any]:
    results: dict[int, Any] = {}
    failures: list[ChildError] = []
    waiting, deadline = list(replies), time.monotonic() + seconds
    while waiting and (left := deadline - time.monotonic()) > 0:
        wait(waiting, min(left, 3600))
        for reply in [reply for reply in waiting if reply.poll()]:
            waiting.remove(reply)
            index = replies.index(reply)
            try:
                results[index], error = pickle.loads(reply.recv_bytes())
            except (EOFError, OSError):
                failures.insert(0, ChildError([index], _death(pids[index])))
                continue
            if isinstance(error, Exception):
                raise error
            if error:
                failures.append(ChildError([index], *error))
        if failures:
            deadline = min(deadline, time.monotonic() + _ECHO_S)
    if failures:
        raise failures[0]
    if waiting:
        stuck = [replies.index(reply) for reply in waiting]
        raise ChildError(stuck, f"did not finish in {seconds:g} s", Cause.STUCK)
    return [results[index] for index in range(len(pids))]


def run_forked(functions: Sequence[Callable[[], T]], seconds: float = math.inf) -> list[T]:
    """What each function returned. Raises `ChildError` once one fails, or if they take longer."""
    pids: list[int] = []
    replies: list[Connection] = []
    parent = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        for function in functions:
            ours, theirs = Pipe(duplex=False)
            replies.append(ours)
            with theirs:
                if not (pid := os.fork()):
                    _serve(function, theirs, parent)
                pids.append(pid)
        return _collect(pids, replies, seconds)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        for reply in replies:
            reply.close()
