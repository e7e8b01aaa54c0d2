"""The lowerings of flex_attention's forward and backward operators."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor import config, ir, lowering
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from flexind.lowerings import attention, mods
from flexind.lowerings.attention import Inputs, Saved
from flexind.lowerings.block_lists import sparsity_of
from flexind.lowerings.flex_nodes import NO_MASK_BLOCK
from flexind.lowerings.nodes import positional
from flexind.lowerings.operands import Operands, dim_order
from flexind.lowerings.options import Options
from flexind.templates.device import Vendor
from flexind.templates.mods.ranges import Domain
from flexind.templates.problem import Problem, Sparsity, Unsupported, score_dtype
from flexind.templates.tensor import Size, Tensor

_SMALL_TABLE = 2**22


@dataclass(frozen=True)
class _Settings:
    """The arguments that end both operators."""

    block_mask: tuple
    scale: Size | float
    kernel_options: dict[str, Any]
    score_captures: Sequence[Any] = ()
    mask_captures: Sequence[Any] = ()


def forward(
    options: Options, query: ir.TensorBox, key: ir.TensorBox, value: ir.TensorBox, score_mod: ir.Subgraph, *rest: Any
) -> tuple:
    inputs, settings = Inputs(query, key, value), _Settings(*rest)
    operands = _start(inputs, settings)
    if attention.is_empty(operands, inputs):
        return attention.empty_forward(operands, inputs)
    problem, captures = _describe(operands, inputs, score_mod, settings, backward=False)
    with_max = settings.kernel_options.get("OUTPUT_MAX", False)
    order = dim_order(V.graph.current_node.meta["val"][0])
    results = attention.lower_forward(operands, problem, options, order, with_max=with_max, score_captures=captures)
    unread_max = () if with_max else (operands.full(problem.query.sizes[:3], 0, torch.float32),)
    return *results, *unread_max


def backward(options: Options, *arguments: Any) -> tuple:
    inputs, saved, settings = Inputs(*arguments[:3]), Saved(*arguments[3:7]), _Settings(*arguments[9:])
    score_mod, joint = arguments[7:9]
    operands = _start(inputs, settings)
    sums = _capture_sums(operands, inputs, joint, settings.score_captures)
    if attention.is_empty(operands, inputs):
        grads = attention.empty_backward(operands, inputs)
    else:
        problem, captures = _describe(operands, inputs, score_mod, settings, backward=True)
        targets = [None if node is None else operands.bind(f"grad_capture_{i}", node) for i, node in enumerate(sums)]
        score_grad = problem.score_mod and mods.score_grad(_decomposed(joint), captures, targets, Domain.of(problem))
        orders = [dim_order(grad) for grad in V.graph.current_node.meta["val"][:3]]
        grads = attention.lower_backward(operands, problem, options, saved, score_grad, orders)
    pairs = zip(sums, settings.score_captures, strict=True)
    return *grads, tuple(_capture_gradient(operands, total, capture) for total, capture in pairs)


def _capture_gradient(operands: Operands, total: ir.TensorBox | None, capture: Any) -> ir.TensorBox | None:
    """Autograd expects one for every tensor that requires it, even if the score only compares or detaches it."""
    if total is not None:
        return lowering.to_dtype(total, capture.get_dtype())
    return operands.full(capture.get_size(), 0, capture.get_dtype()) if isinstance(capture, ir.TensorBox) else None


def stock_can_run(node: fx.Node) -> bool:
    """Stock's CPU kernel yields the output alone, and has no backward."""
    is_forward = len(node.meta["val"]) == 3
    return node.meta["val"][0].device.type != "cpu" or (is_forward and all(user.args[1] == 0 for user in node.users))


def _start(inputs: Inputs, settings: _Settings) -> Operands:
    """Of stock's kernel_options, only the choice of a backend binds us. The others tune stock's kernels."""
    if (backend := settings.kernel_options.get("BACKEND", "AUTO")) != "AUTO":
        raise Unsupported(f"kernel_options asks for BACKEND={backend!r}")
    return Operands(inputs.query.get_device_or_error())


def _describe(
    operands: Operands, inputs: Inputs, score_mod: ir.Subgraph, settings: _Settings, *, backward: bool
) -> tuple[Problem, list[Any]]:
    """The problem, and the captures of its score_mod."""
    problem = attention.describe(operands, inputs, settings.scale)
    sparsity = _sparsity(operands, problem, settings.block_mask, backward=backward)
    domain = Domain.of(problem)
    score_captures = _bind_captures(operands, "score_capture", settings.score_captures)
    mask_captures = _bind_captures(operands, "mask_capture", settings.mask_captures)
    problem = dataclasses.replace(
        problem,
        score_mod=mods.score_mod(_decomposed(score_mod), score_captures, domain),
        mask_mod=mods.mask_mod(_decomposed(settings.block_mask[-1]), mask_captures, domain),
        sparsity=sparsity,
    )
    return problem, score_captures


def _sparsity(operands: Operands, problem: Problem, block_mask: tuple, *, backward: bool) -> Sparsity | None:
    """Torch versions agree on the first ten entries of the operator's tuple, and on its last three."""
    q_block, kv_block = (int(operands.sizes.static(size, "the BlockMask's block size")) for size in block_mask[-3:-1])
    if q_block == kv_block == NO_MASK_BLOCK:
        return None
    by_key = None if block_mask[6] is None else block_mask[6:10]
    return sparsity_of(operands, problem, (q_block, kv_block), block_mask[2:6], by_key, backward=backward)


def _decomposed(mod: ir.Subgraph) -> fx.GraphModule:
    """The mod in Inductor's core operators, which it is in already unless mode="lite" is set."""
    if not config.selective_decompose:
        return mod.graph_module
    examples = [node.meta["val"] for node in mod.graph_module.graph.find_nodes(op="placeholder")]
    with V.fake_mode:
        return make_fx(mod.graph_module, select_decomp_table())(*examples)


def _bind_captures(operands: Operands, name: str, captures: Sequence[Any]) -> list[Tensor | Size | float]:
    return [
        operands.bind(f"{name}_{i}", capture) if isinstance(capture, ir.IRNode) else capture
        for i, capture in enumerate(captures)
    ]


def _capture_sums(
    operands: Operands, inputs: Inputs, joint: ir.Subgraph, captures: Sequence[Any]
) -> list[ir.TensorBox | None]:
    """A zeroed accumulator for each capture that has a gradient."""
    # The joint graph returns the gradients of the score and of the four indices first.
    grads = positional(joint.graph_module.graph.output_node())[0][5:]
    dtype = inputs.query.get_dtype()
    may_widen = dtype == torch.float32 and operands.device.vendor in (Vendor.NVIDIA, Vendor.AMD)

    def accumulator(capture: ir.TensorBox) -> ir.TensorBox:
        # An entry of a small table takes a long chain of atomic adds, whose rounding would show in fp32 gradients.
        wide = may_widen and operands.sizes.hint(capture.get_numel()) <= _SMALL_TABLE
        return operands.full(capture.get_size(), 0, torch.float64 if wide else score_dtype(dtype))

    return [None if grad is None else accumulator(capture) for capture, grad in zip(captures, grads, strict=True)]
