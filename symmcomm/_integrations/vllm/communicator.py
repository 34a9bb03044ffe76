"""vLLM's device communicator, with tensor-parallel all-reduces on our kernels."""

from typing import Any

import torch
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from ..servers.adapter import connect
from ..servers.host import VLLM


class SymmcommCommunicator(CudaCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tensor_parallel = self.unique_name.split(":")[0] == "tp"
        self.adapter = connect(VLLM, self.cpu_group, self.device) if tensor_parallel else None

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if self.adapter and self.adapter.serves(input_):
            return self.adapter.all_reduce(input_)
        return super().all_reduce(input_)

    def destroy(self) -> None:
        if self.adapter:
            self.adapter.close()
            self.adapter = None
        super().destroy()
