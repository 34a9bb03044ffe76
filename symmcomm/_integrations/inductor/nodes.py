"""A call as a node of Inductor's graph. Every collective that we take becomes the same op."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._plan.collectives import COLLECTIVES
from ..._torch import lowering
from ..._torch.compiler import add_node
from ..._torch.modes import keep_in_order
from ...kernels.layout import SHAPE_COLUMN, SHAPE_WHOLE
from .norms import value
from .sites import Description, run_allocating, spell


def _fake_results(text: str, inputs: Sequence[Any]) -> list[Tensor]:
    """Gives results of the right shapes. Bad arguments are left to the real call, which tells the peers."""
    described = Description.parse(text)
    collective = COLLECTIVES[described.collective]
    tensors, results = described.arrange(inputs, [None] * len(collective.results)), []
    for buffer in collective.results.values():
        model: Any = collective.model_for(buffer, tensors)
        shape = list(model.shape)
        if buffer.shape == SHAPE_WHOLE:
            shape[:1] = [(shape or [1])[0] * described.world]
        elif buffer.shape == SHAPE_COLUMN:
            shape[-1:] = [1]
        elif collective.buffers[0].shape == SHAPE_WHOLE:
            shape[:1] = [(shape or [0])[0] // described.world]
        results.append(model.new_empty(shape, dtype=buffer.dtype))
    return results


_library = torch.library.Library("symmcomm", "FRAGMENT")
_library.define("compiled_call(str description, Tensor?[] inputs) -> Tensor[]")
_library.impl("compiled_call", run_allocating, "CompositeExplicitAutograd")
torch.library.register_fake("symmcomm::compiled_call", _fake_results, lib=_library)
keep_in_order(_library, "symmcomm::compiled_call")

_OP = torch.ops.symmcomm.compiled_call.default
lowering.lower_as_statement(_OP, spell)
for _name in ("all_reduce_coalesced", "barrier", "broadcast", "join"):  # which stay ops
    lowering.lower_as_collective(getattr(torch.ops.symmcomm, _name).default)


class CallNode(NamedTuple):
    node: fx.Node
    description: Description
    results: list[fx.Node]  # the collective's buffers that are written

    @property
    def inputs(self) -> Any:
        """The buffers that are read, with None for one that is left out."""
        return self.node.args[1]

    @classmethod
    def insert(cls, before: fx.Node, description: Description, inputs: list[Any]) -> "CallNode":
        graph = before.graph
        with graph.inserting_before(before):
            node = add_node(graph, _OP, description.text(), inputs)
            results = [add_node(graph, operator.getitem, node, index) for index in range(len(value(node)))]
        node.meta |= {
            key: before.meta[key] for key in ("nn_module_stack", "stack_trace") if key in before.meta
        }
        return cls(node, description, results)

    def erase(self) -> None:
        for node in (*self.results, self.node):
            self.node.graph.erase_node(node)
