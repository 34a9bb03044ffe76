"""Keeps the drop-in's asynchronous CPU calls in order with those that their group makes without us.

A blocking barrier of the group must follow them. And the first of them must not block for set-up, which
therefore runs on a thread, while the group's own calls, and later ones of ours, stay behind it.
"""

import atexit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._runtime.lifetime import is_orderly
from .._runtime.queue import Task, Worker
from .._runtime.work import Work, new_work

POSSIBLE = hasattr(dist.ProcessGroup, "register_pre_hook")
_STOP_S = 2.0
_HOOK = 0x73796D6D


class Escort:
    def __init__(self, group: Any, wait_for_calls: Callable[[], None]) -> None:
        self.starter, self._wait_for_calls = Worker("symmcomm-set-up"), wait_for_calls
        self._group, self._notifier = group, Worker("symmcomm-futures")
        group.register_pre_hook(_HOOK, self._before)
        atexit.register(self._at_exit)

    def _before(self, call: Any) -> None:
        self.catch_up()
        if call.name == type(call.name).BARRIER and not call.async_op:  # an asynchronous one must not block
            self._wait_for_calls()

    def catch_up(self) -> None:
        if not self.starter.is_current():
            self.starter.wait()

    def _at_exit(self) -> None:
        if is_orderly():
            self.catch_up()
            self._wait_for_calls()
            self._notifier.stop(_STOP_S)  # a thread that is inside a callback when Python ends would abort it

    def defer(self, results: list[torch.Tensor], issue: Callable[[], Any]) -> Work:
        issued: list[Work] = []
        task = Task(lambda: issued.append(issue()))
        self.starter.start()
        self.starter.add(task)
        return new_work(
            results, lambda seconds: task.finish(seconds) and issued[0]._finish(seconds), self._notifier
        )

    def stop(self) -> None:
        atexit.unregister(self._at_exit)
        self._group.unregister_pre_hook(_HOOK)  # the collector cannot see that circle
        self.starter.stop(0)
        self._notifier.stop(0)
