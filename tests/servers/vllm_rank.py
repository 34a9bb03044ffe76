"""Starts vLLM's distributed state and worker on a rank. The plugin is reached through its entry point."""

import contextlib
from pathlib import Path
from unittest import mock

import torch

from tests.servers import contract


def configure(rank, **arguments):
    """The configuration that vLLM makes from a command line."""
    from vllm.engine.arg_utils import EngineArgs

    defaults = {
        "model": contract.tiny_model(Path(rank.folder, f"model-{rank.rank}")),
        "tensor_parallel_size": rank.world,
        "distributed_executor_backend": "mp",
        "max_num_batched_tokens": 128,
        # The default where FlashInfer is installed.
        "compilation_config": {"pass_config": {"fuse_allreduce_rms": True}},
    }
    return EngineArgs(skip_tokenizer_init=True, **defaults | arguments).create_engine_config()


def start(rank, **arguments):
    """Also restarts: it first destroys the groups of an earlier start."""
    lines = contract.record_lines("vllm")
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    config = rank.kept["config"] = configure(rank, **arguments)
    distributed.set_custom_all_reduce(False)  # the node cannot run its kernel
    with set_current_vllm_config(config):
        if "server" in rank.kept:
            distributed.destroy_model_parallel()
        else:
            address = f"file://{rank.folder}/vllm-store"
            distributed.init_distributed_environment(rank.world, rank.rank, address, rank.rank, "nccl")
        distributed.initialize_model_parallel(rank.world)
    rank.kept["group"], rank.kept["rows"] = distributed.get_tp_group(), {"dim": 0}
    rank.kept["server"] = contract.Server(
        distributed.tensor_model_parallel_all_reduce,
        distributed.tensor_model_parallel_all_gather,
        distributed.tensor_model_parallel_reduce_scatter,
        lambda: distributed.graph_capture(rank.device),
        getattr(distributed.get_tp_group().device_communicator, "adapter", None),
        lines,
    )


def worker(rank, runner, **arguments):
    """The worker that vLLM builds for this command line, on the groups that `start` has made."""
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    wrapper = WorkerWrapperBase(rpc_rank=0)
    place = {"local_rank": rank.rank, "rank": rank.rank, "distributed_init_method": ""}
    wrapper.init_worker([{"vllm_config": configure(rank, **arguments), **place}])
    with mock.patch.object(Worker, "init_device", lambda self: setattr(self, "model_runner", runner)):
        wrapper.worker.init_device()
    return wrapper.worker


def norm_layer(weight, gemma=False):
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    layer = (GemmaRMSNorm if gemma else RMSNorm)(len(weight), eps=1e-6).to(weight)
    layer.weight.data.copy_(weight)
    return layer


@contextlib.contextmanager
def compiled(config, weight, gemma=False, quantiser=None):
    """Gives an all-reduce, vLLM's norm layer and any quantisation, as vLLM compiles them in a model."""
    from vllm.compilation.decorators import support_torch_compile
    from vllm.config import set_current_vllm_config
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.forward_context import set_forward_context

    @support_torch_compile(dynamic_arg_dims={"partial": 0, "residual": 0})
    class Block(torch.nn.Module):
        def __init__(self, *, vllm_config):
            super().__init__()
            self.norm, self.quantise = norm_layer(weight, gemma), quantiser and quantiser()

        def forward(self, partial, residual, scale=None):
            total = tensor_model_parallel_all_reduce(partial)
            normed, added = (self.norm(total), total) if residual is None else self.norm(total, residual)
            return (normed, added) if scale is None else (*self.quantise(normed, scale), added)

    torch._dynamo.reset()
    with (
        set_current_vllm_config(config),
        config.kernel_config.ir_op_priority.set_priority(),
        set_forward_context(None, config),
        torch.inference_mode(),
    ):
        yield Block(vllm_config=config)
