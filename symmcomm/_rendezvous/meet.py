"""The steps of set-up, in order."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import __version__, _shared_memory
from .._dispatch.choose import Policy
from .._dispatch.stored import load_table
from .._dispatch.table import Hardware, Row
from .._engines.base import Engine
from .._engines.cpu import CpuEngine
from .._environment import is_set, log
from .._errors import CollectiveError, RankState, name_ranks
from .._health.control import Control, control_bytes
from .._health.diagnosis import Context
from .._health.monitor import Monitor
from .._options import Options
from ..kernels import layout
from . import self_test
from .mesh import UNREACHABLE, Mesh
from .votes import Ballot, Declined, StoreVotes, attempt, tally

_CONNECT_S = 30.0  # whatever the timeout: a rank that dies before it has connected leaves no other sign
_STEP_S = 120.0  # at least: a short timeout meant for calls must not cut off a rank that is compiling


@dataclass(frozen=True)
class Meeting:
    """With no engine, the ranks agreed to fall back, and `policy.declined` says why."""

    policy: Policy
    monitor: Monitor
    engine: Engine | None = None
    hardware: Hardware | None = None


def _new_engine(options: Options) -> Engine:
    if is_set("SYMMCOMM_DISABLE"):
        raise RuntimeError("SYMMCOMM_DISABLE is set")
    if options.device.type == "cpu":
        return CpuEngine(options)
    from .._engines.cuda.engine import CudaEngine

    return CudaEngine(options)


def _compare(settings: list[dict[str, Any]]) -> None:
    for name in settings[0]:
        values = [setting.get(name) for setting in settings]
        usual = Counter(values).most_common(1)[0][0]
        if odd := [rank for rank, value in enumerate(values) if value != usual]:
            reason = f"ranks differ in {name}: rank {odd[0]} has {values[odd[0]]!r}"
            raise Declined(f"{reason}, and rank {values.index(usual)} has {usual!r}", odd)


class _Setup:
    def __init__(self, store: dist.Store, options: Options, undo: contextlib.ExitStack) -> None:
        self.options, self.undo = options, undo
        self.votes = StoreVotes(store, options.rank, options.world)
        self.mesh = undo.enter_context(contextlib.closing(Mesh(options.rank, options.world)))
        self.settings: list[dict[str, Any]] = []
        # Closed last, since the engine's device may have it mapped.
        self.control_undo = undo.enter_context(contextlib.ExitStack())

    def store_vote(self, step: str, action: Callable[[], Any]) -> list[Any]:
        return tally(step, self.votes.exchange(step, attempt(action), _CONNECT_S, self.mesh.attend))

    def vote(self, step: str, action: Callable[[], Any], shares: bool = False) -> list[Any]:
        """With `shares`, `action` returns a descriptor or None, and `mesh.descriptors` gets them all."""
        ballot = attempt(action)
        descriptor = ballot.get("value") if shares else None
        return tally(step, self.mesh.exchange(step, ballot, max(self.options.timeout, _STEP_S), descriptor))

    def arrive(self) -> list[Ballot]:
        def start() -> Ballot:
            self.engine = self.undo.enter_context(contextlib.closing(_new_engine(self.options)))
            return {"device": self.engine.describe(), "invitation": self.mesh.listen()}

        own = {"settings": {"version": __version__} | self.options.shared(), "timeout": self.options.timeout}
        ballots = self.votes.exchange("arrival", attempt(start) | own, self.options.timeout, self.mesh.attend)
        self.settings = [ballot["settings"] for ballot in ballots]
        _compare(self.settings)
        return ballots

    def run(self) -> Meeting:
        options, mesh = self.options, self.mesh
        ballots = self.arrive()
        arrivals, engine = tally("start-up", ballots), self.engine
        self.store_vote("connecting", lambda: mesh.connect([arrival["invitation"] for arrival in arrivals]))
        self.store_vote("accepting", mesh.finish_admitting)

        devices = [arrival["device"] for arrival in arrivals]
        links = self.vote("reading the topology", lambda: engine.link(devices))
        hardware = engine.hardware(devices, links)
        first = options.rank == 0  # its table and its control block serve all
        tables = self.vote(
            "reading the table", lambda: first and [astuple(row) for row in load_table(hardware)]
        )

        size = control_bytes(options.world)
        self.vote(
            "creating the control block",
            lambda: _shared_memory.create("control", size) if first else None,
            True,
        )
        self.vote("mapping the control block", self.map_control)
        self.vote("allocating the workspace", engine.allocate, shares=True)
        self.vote("mapping the peers' memory", lambda: engine.attach(mesh.descriptors, self.control))

        policy = Policy(
            world=options.world,
            table=tuple(Row(*row) for row in tables[0]),
            kernels=options.kernels,
            has_fallback=options.fallback is not None,
            max_bytes=options.max_bytes,
            push_one_shot_bytes=engine.push_one_shot_bytes,
        )
        routes = self_test.routes(policy)
        self.vote("loading the kernels", lambda: engine.load(routes))
        engine.set_timeout(self_test.DEADLINE_S)
        gave_up = self.vote("the self-test", lambda: self_test.self_test(engine, self.control, routes))
        self_test.judge(self.control, gave_up)
        engine.set_timeout(options.timeout)

        log.info(
            "rank %d of %d is ready on %s: %s", options.rank, options.world, options.device, asdict(hardware)
        )
        timeouts = [ballot["timeout"] for ballot in ballots]
        on_cpu = options.device.type == "cpu"
        context = Context(timeouts, self.control.own(layout.RECORD_CALL), on_cpu, engine.name_error)
        monitor = Monitor(self.control, mesh.peers, context, None if on_cpu else engine.device_error)
        return Meeting(policy, monitor, engine, hardware)

    def map_control(self) -> None:
        control = Control(self.mesh.descriptors[0], self.options.rank, self.options.world)
        self.control = self.control_undo.enter_context(contextlib.closing(control))


def _refuse_capture(device: torch.device) -> None:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return
    # The default stream cannot be captured, and asking about it would start a context.
    if torch._C._cuda_getCurrentRawStream(device.index):
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a communicator cannot be built during CUDA graph capture:"
                    " build it, or make the same call once, on every rank before capturing"
                )


def meet(store: dist.Store, options: Options) -> Meeting:
    """All ranks get the kernels, or all fall back, or all raise."""
    _refuse_capture(options.device)
    with contextlib.ExitStack() as undo:
        setup = _Setup(store, options, undo)
        try:
            meeting = setup.run()
            undo.pop_all()
            return meeting
        except Declined as declined:
            reason, culprits = str(declined), declined.culprits
    if without := [rank for rank, settings in enumerate(setup.settings) if not settings["fallback"]]:
        states = [RankState("in_progress", 0, "")] * options.world
        raise CollectiveError(f"{reason}. There is no fallback on {name_ranks(without)}", culprits, states)
    most = layout.MAX_CPU_RANKS if options.device.type == "cpu" else layout.MAX_GPU_RANKS
    beyond_one_machine = UNREACHABLE in reason or options.world > most
    expected = is_set("SYMMCOMM_DISABLE") or (options.may_span_hosts and beyond_one_machine)
    say = log.warning if options.rank == 0 and not expected else log.info
    say("all %d ranks use the fallback: %s", options.world, reason)
    monitor = Monitor(
        Control(-1, options.rank, options.world), {}, Context([options.timeout] * options.world)
    )
    return Meeting(Policy(options.world, (), options.kernels, declined=reason), monitor)
