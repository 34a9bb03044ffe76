"""vLLM's GPU worker, which raises instead of handing on a step that a failed all-reduce took part in.

A replayed graph runs none of our Python, so nothing else would notice.
"""

from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from ..servers.adapter import check_all
from . import op  # noqa: F401 (a graph from vLLM's compile cache may hold the op)


# Registered, not derived, so that whatever else vLLM asks of an output reaches the real one.
@AsyncModelRunnerOutput.register
class _CheckedOutput:
    """A step that is still running on the GPU."""

    def __init__(self, pending: Any) -> None:
        self._pending = pending

    def get_output(self) -> Any:
        output = self._pending.get_output()
        check_all()
        return output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pending, name)


def _checked(output: Any) -> Any:
    check_all()
    return _CheckedOutput(output) if isinstance(output, AsyncModelRunnerOutput) else output


class CheckedWorker(Worker):
    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().execute_model(*args, **kwargs))

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().sample_tokens(*args, **kwargs))
