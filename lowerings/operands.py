"""The tensors of one attention call: Inductor's nodes on one side, the templates' `Tensor`s on the other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.utils import convert_shape_to_symint
from torch._inductor.virtualized import V
from torch.fx.experimental import _config as tracing_config
from torch.fx.experimental.proxy_tensor import make_fx

from flexind.lowerings import compat
from flexind.lowerings.device import describe_device
from flexind.lowerings.sizes import GraphSizes, typical
from flexind.templates.device import Vendor
from flexind.templates.tensor import Size, Tensor, divides

_VECTOR_BYTES = 16


class Operands:
    """Names the nodes that a recipe will read and write."""

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        self.device = describe_device(torch_device)
        self.sizes = GraphSizes()
        self.nodes: dict[str, ir.IRNode] = {}

    def bind(self, name: str, node: ir.IRNode) -> Tensor:
        if node.get_device() != self.torch_device:
            node = lowering.to_device(cast(ir.TensorBox, node), self.torch_device)
        node = ir.ExternKernel.realize_input(node)
        # Until a layout is frozen, Inductor may still change its strides.
        _, layout = ir.as_storage_and_layout(node, freeze=True)
        self.nodes[name] = node
        sizes, strides = (tuple(map(self.sizes.simplify, extents)) for extents in (node.get_size(), layout.stride))
        return Tensor(name, node.get_dtype(), sizes, strides, aligned=not ir.is_unaligned(node))

    def bind_matrices(self, name: str, node: ir.IRNode) -> Tensor:
        """Binds an operand of the matrix products, through a copy where NVIDIA's vector loads need one."""
        tensor = self.bind(name, node)
        if self.device.vendor is not Vendor.NVIDIA:
            return tensor
        tensor = replace(tensor, aligned=tensor.aligned or self._guard_aligned(self.nodes[name]))
        if not self._gains_from_copy(tensor):
            return tensor
        copy = ir.ExternKernel.copy_input(node)
        ir.as_storage_and_layout(copy, freeze=True, exact_strides=ir.FlexibleLayout.contiguous_strides(copy.get_size()))
        return self.bind(name, copy)

    def allocate(
        self, name: str, dtype: torch.dtype, sizes: Sequence[Size], order: Sequence[int] | None = None
    ) -> tuple[ir.TensorBox, Tensor]:
        """An uninitialised tensor, dense in this order of dimensions (outermost first)."""
        strides = order and ir.FlexibleLayout.fill_ordered(list(map(sympy.sympify, sizes)), order[::-1])
        node = lowering.empty_strided(list(sizes), strides, dtype=dtype, device=self.torch_device)
        return node, self.bind(name, node)

    def full(self, sizes: Sequence[Size], value: float, dtype: torch.dtype) -> ir.TensorBox:
        return lowering.full(list(map(sympy.sympify, sizes)), value, dtype=dtype, device=self.torch_device)

    def _guard_aligned(self, node: ir.IRNode) -> bool:
        """Inductor takes a view at a dynamic offset for unaligned, such as one layer of a cache for all."""
        storage, layout = ir.as_storage_and_layout(node)
        offsets = [layout.offset * node.get_dtype().itemsize]
        if storage.get_name() in V.graph.unaligned_buffers:
            sources = V.graph.graph.find_nodes(op="placeholder", target=storage.get_name())
            traced = sources[0].meta["val"] if sources else None
            # Dynamo guards no static offset.
            if traced is None or not isinstance(traced.storage_offset(), torch.SymInt):
                return False
            offsets.append(traced.storage_offset().node.expr * traced.itemsize)
        return all(self.sizes.guard(sympy.Eq(sympy.Mod(offset, _VECTOR_BYTES), 0)) for offset in offsets)

    def _gains_from_copy(self, tensor: Tensor) -> bool:
        if tensor.sizes[-1] != 1 and tensor.strides[-1] != 1:
            return True
        vector = _VECTOR_BYTES // tensor.dtype.itemsize
        if not divides(vector, tensor.sizes[-1], self.sizes):
            return False
        steps = (step for size, step in zip(tensor.sizes[:-1], tensor.strides[:-1], strict=True) if size != 1)
        return not (tensor.aligned and all(self.sizes.guard(sympy.Eq(sympy.Mod(step, vector), 0)) for step in steps))


def dim_order(traced: torch.Tensor) -> list[int]:
    """The dimensions of a (batch, heads, length, head dim) tensor, outermost first, but with the head dim last."""
    return [*sorted(range(3), key=lambda axis: -typical(traced.stride()[axis])), 3]


def inline(function: Callable[..., Any], *arguments: ir.IRNode | Size | None) -> Any:
    """Adds a function of torch tensors and sizes to the graph being lowered, and returns the nodes of its results."""

    def example(argument: ir.IRNode | Size | None) -> Any:
        if not isinstance(argument, ir.IRNode):
            return None if argument is None else convert_shape_to_symint([argument])[0]
        sizes = convert_shape_to_symint(argument.get_size())
        return torch.empty(sizes, dtype=argument.get_dtype(), device=argument.get_device())

    with V.fake_mode:
        traced = make_fx(lambda *examples: function(*examples), select_decomp_table())(*map(example, arguments))
    traced.graph.eliminate_dead_code()
    for check in traced.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg):
        # Inductor's own may throw in a parallel loop, which ends the process.
        if check.all_input_nodes[0].meta["val"].is_cpu and compat.reports_failed_fallbacks():
            check.meta["should_fallback"] = True
    return lowering.process_subgraph_nodes(traced, list(arguments))


def inline_for_all_sizes(function: Callable[..., Any], *arguments: ir.IRNode | Size | None) -> Any:
    """`inline`, where torch may not ask whether a size such as a count of blocks is 1, and keep the example's answer.

    Torch 2.11 then cannot take a slice with an open end, not even `:`.
    """
    with tracing_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return inline(function, *arguments)


def once[T](key: Hashable, compute: Callable[[], T]) -> T:
    """Shares work between the layers of the graph being lowered. Name tensors by their FX nodes, which never change."""
    done = vars(V.graph).setdefault("flexind_shared", {})
    if key not in done:
        done[key] = compute()
    return done[key]
