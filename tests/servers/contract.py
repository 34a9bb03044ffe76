"""What both plugins promise, as functions for a rank on which a server has been started."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
import torch

import symmcomm
from tests import reference

SHAPES = [(1, 64), (7, 333), (48, 2304)]


@dataclass
class Server:
    all_reduce: Callable  # the server's own `tensor_model_parallel_all_reduce`
    graph_capture: Callable  # its own context, which yields the stream to capture on
    adapter: Any  # None if the plugin is inactive
    lines: list[str]  # what the plugin logged

    def kernel_calls(self):
        stats = self.adapter.communicator.stats()
        assert not stats["fallbacks"]
        return sum(stats["calls"].values())

    def capture(self, function):
        graph = torch.cuda.CUDAGraph()
        with self.graph_capture() as context, torch.cuda.graph(graph, stream=context.stream):
            result = function()
        return graph, result


ON_IMPORT = ("registration", "c10d")  # what `import torch` loads


def record_lines(package):
    """The list that collects what the plugin, or symmcomm itself, logs from now on."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("symmcomm").addHandler(handler)
    plugin = logging.getLogger(f"{package}.symmcomm")
    plugin.setLevel(logging.INFO)
    # A filter, since vLLM removes the handlers below its logger whenever it configures logging.
    plugin.addFilter(lambda record: handler.emit(record) or True)
    return lines


def lines(rank):
    return rank.kept["server"].lines


def is_active(rank):
    return "server" in rank.kept and rank.kept["server"].adapter is not None


def restart_disabled_on(rank, start, culprit):
    """Only the culprit's kernels are off. Also sees that the old group's communicator was closed."""
    old = rank.kept["server"].adapter.communicator
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYMMCOMM_DISABLE", str(int(rank.rank == culprit)))
        start(rank)
    with pytest.raises(RuntimeError, match="closed"):
        old.check()


def exact_eagerly(rank):
    server = rank.kept["server"]
    for dtype in reference.FLOATS:
        for shape in SHAPES:
            tensors = reference.inputs(rank.world, shape, dtype)
            mine, before = tensors[rank.rank].to(rank.device), server.kernel_calls()
            reference.assert_same_bits(server.all_reduce(mine), reference.reduce(tensors), (dtype, shape))
            reference.assert_same_bits(mine, tensors[rank.rank], "the input")
            assert server.kernel_calls() == before + 1


def exact_in_a_graph(rank):
    """With no warm-up: each of these calls is the first of its size."""
    server, shape = rank.kept["server"], (5, 1000)
    inputs = [torch.zeros(shape, dtype=dtype, device=rank.device) for dtype in reference.FLOATS]
    before = server.kernel_calls()
    graph, outputs = server.capture(lambda: [server.all_reduce(tensor) for tensor in inputs])
    assert server.kernel_calls() == before + len(inputs)
    for seed in range(3):
        drawn = [reference.inputs(rank.world, shape, dtype, seed) for dtype in reference.FLOATS]
        for static, tensors in zip(inputs, drawn, strict=True):
            static.copy_(tensors[rank.rank])
        graph.replay()
        for static, output, tensors in zip(inputs, outputs, drawn, strict=True):
            reference.assert_same_bits(output, reference.reduce(tensors), (seed, output.dtype))
            reference.assert_same_bits(static, tensors[rank.rank], "the input")


def sum_is_right(rank, elements=100, dtype=torch.float32):
    result = rank.kept["server"].all_reduce(
        torch.full((elements,), rank.rank + 1, dtype=dtype).to(rank.device)
    )
    assert (result.cpu() == rank.world * (rank.world + 1) // 2).all()


def declined_calls_take_the_servers_path(rank):
    server = rank.kept["server"]
    largest, before = server.adapter.max_bytes // 4, server.kernel_calls()
    sum_is_right(rank, largest + 1)
    sum_is_right(rank, dtype=torch.int32)
    assert server.kernel_calls() == before
    sum_is_right(rank, largest)
    assert server.kernel_calls() == before + 1


def norm_inputs(rank, tokens, seed=0, hidden=256, dtype=torch.bfloat16):
    """This rank's three arguments, and the two results that they must give with an epsilon of 1e-6."""
    tensors = reference.inputs(rank.world, (tokens, hidden), dtype, seed)
    residual = reference.inputs(1, (tokens, hidden), dtype, seed + 100)[0]
    weight = torch.linspace(0.5, 1.5, hidden).to(dtype)
    added = reference.reduce(tensors) + residual
    normed = torch.nn.functional.rms_norm(added.float(), (hidden,), weight.float(), 1e-6).to(dtype)
    return [each.to(rank.device) for each in (tensors[rank.rank], residual, weight)], (normed, added)


def assert_normed(results, expected):
    torch.testing.assert_close(results[0].cpu(), expected[0])
    reference.assert_same_bits(results[1], expected[1], "the residual")


def capture_a_step(rank):
    server = rank.kept["server"]
    ones = rank.kept["input"] = torch.ones(4, 64, device=rank.device)
    rank.kept["graph"], rank.kept["output"] = server.capture(lambda: server.all_reduce(ones))


def next_call_names(rank, culprit):
    with pytest.raises(symmcomm.PeerLostError) as raised:
        rank.kept["server"].all_reduce(rank.kept["input"])
    assert raised.value.culprits == (culprit,)
