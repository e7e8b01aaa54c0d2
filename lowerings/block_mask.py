"""The lowering of `flexind.create_block_mask`."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv

from flexind import fallbacks
from flexind.lowerings import mods, report
from flexind.lowerings.block_mask_operators import kept_scores, lists_of
from flexind.lowerings.mods.translate import expression
from flexind.lowerings.nodes import operator_of
from flexind.lowerings.operands import Operands, inline
from flexind.lowerings.options import Options
from flexind.templates.block_mask.request import Request, Side
from flexind.templates.mods.ranges import Domain
from flexind.templates.problem import Unsupported
from flexind.templates.select import select_block_mask
from flexind.templates.tensor import Size

aten, prims = torch.ops.aten, torch.ops.prims
POSITIONS, BLOCK_LISTS = torch.ops.flexind.positions.default, torch.ops.flexind.block_lists.default

_CONSTANTS = (aten.full.default, aten.scalar_tensor.default)


def name_captures(graph: fx.Graph) -> None:
    """Makes what each mask reads an argument of its `block_lists`, so that the lowering is handed it."""
    for node in graph.find_nodes(op="call_function", target=BLOCK_LISTS):
        node.update_arg(4, [leaf for leaf in _mask_graph(node)[1] if isinstance(leaf.meta["val"], torch.Tensor)])


def block_lists(options: Options, arguments: dict[str, Any]) -> tuple:
    try:
        return _with_our_kernels(options, arguments)
    except Unsupported as reason:
        report.mask_declined(reason, options)
        return _with_reductions(**arguments)


def _with_our_kernels(options: Options, arguments: dict[str, Any]) -> tuple:
    """Nothing reads the dense mask afterwards, so Inductor drops the operations that would compute it."""
    operands = Operands(arguments["keep"].get_device())
    graph, leaves = _mask_graph(V.graph.current_node)
    tensors = (operands.bind(f"mask_capture_{i}", node) for i, node in enumerate(arguments["captures"]))
    values = (leaf.meta["val"] for leaf in leaves)
    captures = [next(tensors) if isinstance(value, torch.Tensor) else expression(value) for value in values]
    batch, heads, q_len, kv_len = map(operands.sizes.simplify, arguments["keep"].get_size())
    domain = Domain(operands.sizes, batch, heads, q_len, kv_len)

    def side(length: Size, axis: int) -> Side:
        block, count = int(arguments["blocks"][axis]), operands.sizes.simplify(arguments["counts"][axis])
        return Side(length, block, count, FloorDiv(sympy.sympify(length), block) if arguments["separate_full"] else 0)

    mask = mods.dense_mask(graph, captures, domain)
    request = Request("lists", operands.device, domain, mask, side(q_len, 0), side(kv_len, 1))
    recipe = select_block_mask(request, options.template)
    results = [operands.allocate(tensor.name, tensor.dtype, tensor.sizes)[0] for tensor in request.outputs]
    fallbacks.emit(recipe, operands.nodes, operands.torch_device)
    return tuple(results)


def _mask_graph(lists: fx.Node) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The operations from the positions to the dense mask as a graph of their own, and the nodes that it takes."""
    inside: set[fx.Node] = set()
    for node in lists.graph.nodes:
        # What follows from a size, or from the lists of an earlier mask, is a capture like any other.
        final = operator_of(node) is BLOCK_LISTS or isinstance(node.meta.get("val"), torch.SymInt)
        if node.target is POSITIONS or not (final or inside.isdisjoint(node.all_input_nodes)):
            inside.add(node)
    needed = {lists.args[0]}
    for node in reversed(lists.graph.nodes):
        if node in needed and (node in inside or _is_constant(node)):
            inside.add(node)
            needed.update(node.all_input_nodes)
    ordered = [node for node in lists.graph.nodes if node in needed]
    leaves = [node for node in ordered if node not in inside]
    graph, copies = fx.Graph(), {}
    for node in leaves:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta.update(node.meta)
    for node in ordered:
        if node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[lists.args[0]])
    return fx.GraphModule({}, graph), leaves


def _is_constant(node: fx.Node) -> bool:
    """Such as the `True` that and_masks starts from. As a capture it would cost a kernel and hide its value."""
    is_view = getattr(node.target, "is_view", False)
    return node.target in _CONSTANTS or (is_view and _is_constant(node.all_input_nodes[0]))


def _with_reductions(keep: ir.TensorBox, blocks: Any, counts: Any, separate_full: bool, captures: Any) -> tuple:
    """Inductor fuses the mask into the reductions over its blocks."""
    blocks = list(map(int, blocks))

    def lists(dense: torch.Tensor, rows: int, columns: int) -> list[torch.Tensor]:
        return lists_of(kept_scores(dense, blocks, (rows, columns)), blocks, separate_full)

    return tuple(inline(lists, keep, *counts))


def _positions(length: Size, device: torch.device) -> ir.TensorBox:
    return lowering.iota(length, start=0, step=1, dtype=torch.int64, device=device, requires_grad=False)


# These operators are our own, so their lowerings may serve the stock backend too.
lowering.register_lowering(POSITIONS, type_promotion_kind=None)(_positions)
lowering.register_lowering(BLOCK_LISTS, type_promotion_kind=None)(_with_reductions)
