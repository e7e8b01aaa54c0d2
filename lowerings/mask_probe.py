"""For `flexind.explain`: copies the tensors of a call's mask as the graph runs, and evaluates the mask on them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, override

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from flexind.lowerings.operands import Operands
from flexind.templates.mods.primitives import PRIMITIVES
from flexind.templates.mods.program import Node, in_order
from flexind.templates.problem import BlockList, Problem
from flexind.templates.tensor import Size, Tensor

_probes: weakref.WeakValueDictionary[int, MaskProbe] = weakref.WeakValueDictionary()


class MaskProbe:
    def __init__(self, operands: Operands, problem: Problem) -> None:
        self._problem, self._device = problem, operands.torch_device
        nodes = in_order([problem.mask_mod.result]) if problem.mask_mod else []
        read = [node.value for node in nodes if node.op == "load"]
        read += [tensor for listed in problem.block_lists(by_query=True) for tensor in (listed.counts, listed.indices)]
        self._names = list(dict.fromkeys(tensor.name for tensor in read))
        sizes = [problem.batch, problem.heads, problem.q_len, problem.kv_len]
        sizes += [node.value for node in nodes if node.op == "size"]
        sizes += [size for tensor in read for size in (*tensor.sizes, *tensor.strides)]
        self._symbols = sorted({symbol for size in sizes for symbol in sympy.sympify(size).free_symbols}, key=str)
        self._values: dict[sympy.Symbol, int] = {}
        self._tensors: dict[str, torch.Tensor] | None = None
        _probes[id(self)] = self
        _Tap(id(self), [operands.nodes[name] for name in self._names], self._symbols, self._device)

    @property
    def has_run(self) -> bool:
        return self._tensors is not None

    @property
    def sizes(self) -> tuple[int, ...]:
        """Batch, heads, queries and keys."""
        problem = self._problem
        return self._ints([problem.batch, problem.heads, problem.q_len, problem.kv_len])

    def kept(self, batch: int, head: int, queries: range) -> torch.Tensor:
        """Which scores of these queries count, by the block lists and the mask_mod."""
        q = torch.tensor(queries, device=self._device)[:, None]
        kv = torch.arange(self.sizes[3], device=self._device)
        keep = torch.ones(len(q), len(kv), dtype=torch.bool, device=self._device)
        if self._problem.mask_mod is not None:
            arguments = {"b": q.new_tensor(batch), "h": q.new_tensor(head), "q": q, "kv": kv}
            keep = keep & self._evaluate(self._problem.mask_mod.result, arguments)
        if self._problem.sparsity is None:
            return keep
        partial, *full = (self._listed(one, batch, head, q, kv) for one in self._problem.block_lists(by_query=True))
        return (keep & partial) | full[0] if full else keep & partial

    def keep(self, tensors: Sequence[torch.Tensor], values: Sequence[int]) -> None:
        self._values = dict(zip(self._symbols, values, strict=True))
        copies = (torch._prims_common.clone_preserve_strides(tensor) for tensor in tensors)
        self._tensors = dict(zip(self._names, copies, strict=True))

    def _listed(self, blocks: BlockList, batch: int, head: int, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        sparsity = self._problem.sparsity
        assert sparsity is not None
        line = q[:, 0] // sparsity.q_block
        counts, indices = (self._view(tensor)[batch, head, line] for tensor in (blocks.counts, blocks.indices))
        spare = len(kv) // sparsity.kv_block + 1
        columns = torch.where(torch.arange(indices.shape[1], device=self._device) < counts[:, None], indices, spare)
        met = q.new_zeros((len(q), spare + 1), dtype=torch.bool).scatter(1, columns.long(), True)
        return met[:, kv // sparsity.kv_block]

    def _evaluate(self, root: Node, arguments: Mapping[str, torch.Tensor]) -> torch.Tensor:
        values: dict[Node, torch.Tensor] = {}
        for node in in_order([root]):
            operands = [values[arg] for arg in node.args]
            if node.op in PRIMITIVES:
                value = PRIMITIVES[node.op].meaning(*operands)
            elif node.op == "load":
                value = self._view(node.value)[tuple(operands)]
            elif node.op in ("constant", "size"):
                number = node.value if node.op == "constant" else float(node.value.subs(self._values))
                value = torch.tensor(number, dtype=node.dtype, device=self._device)
            else:
                value = arguments[node.value] if node.op == "argument" else operands[0]
            values[node] = value.to(node.dtype)
        return values[root]

    def _view(self, tensor: Tensor) -> torch.Tensor:
        assert self._tensors is not None
        return self._tensors[tensor.name].as_strided(self._ints(tensor.sizes), self._ints(tensor.strides))

    def _ints(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        return tuple(int(sympy.sympify(size).subs(self._values)) for size in sizes)


def receive(key: int, tensors: Sequence[torch.Tensor], values: Sequence[int]) -> None:
    """Called by the generated wrapper."""
    if (probe := _probes.get(key)) is not None:
        probe.keep(tensors, values)


class _Tap(ir.ExternKernel):
    def __init__(self, key: int, nodes: list[ir.IRNode], symbols: list[sympy.Symbol], device: torch.device) -> None:
        self.key, self.nodes = key, [self.unwrap_storage_for_input(node) for node in nodes]
        super().__init__(None, ir.NoneLayout(device=device), self.nodes, symbols)
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def has_side_effects(self) -> bool:
        return True

    @override
    def codegen(self, wrapper: Any) -> None:
        tensors = ", ".join(node.codegen_reference() for node in self.nodes)
        wrapper.add_import_once(f"import {__name__}")
        wrapper.writeline(f"{self.name} = {__name__}.receive({self.key}, [{tensors}], {list(self.constant_args)})")
