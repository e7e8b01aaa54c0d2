"""Gives the operands of torch.cond the strides that its branches were compiled for.

Inductor passes them in whatever layout it chose, which after attention is often a transposed one. A package checks no
strides there, and so would compute with misplaced elements.
"""

from __future__ import annotations

import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.virtualized import V

from flexind.lowerings import compat
from flexind.lowerings.nodes import positional, traced


def pin_operands(graph: fx.Graph) -> None:
    for operator in compat.branching_operators():
        for node in graph.find_nodes(op="call_function", target=operator):
            *others, operands = positional(node)
            with graph.inserting_before(node):
                node.args = (*others, tuple(map(_pinned, operands)))


def _pinned(operand: object) -> object:
    if not (isinstance(operand, fx.Node) and isinstance(traced(operand), torch.Tensor)):
        return operand
    pinned = operand.graph.call_function(flexind_as_traced, (operand,))
    pinned.meta["val"] = traced(operand)
    return pinned


def flexind_as_traced(tensor: ir.TensorBox) -> ir.IRNode:
    return ir.ExternKernel.require_exact_strides(tensor, traced(V.graph.current_node).stride())


compat.lowering_function(flexind_as_traced, lambda tensor: tensor)
