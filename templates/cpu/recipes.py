"""Describes a forward or backward call as the `Call` struct that the headers are templates of."""

from __future__ import annotations

from dataclasses import dataclass

import sympy
import torch

from flexind.templates.cpu.printer import print_bounds, print_mod
from flexind.templates.cpu.source import Parameters, Struct, braces, cpp_launch, cpp_type
from flexind.templates.launch import Recipe
from flexind.templates.mods.program import Mod
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import rectangle_tests
from flexind.templates.problem import Backward, BlockList, Forward, Problem, Unsupported
from flexind.templates.tensor import Tensor

_QUERY_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_DECODE_ROWS = 8
_SKIPPED_TOGETHER = (16, 1)
"""A strip of queries, which is twice as long with AVX-512, and one key."""


@dataclass(frozen=True)
class CpuConfig:
    """The sizes of tiles are not here: they follow from the vector width when the kernel is compiled."""

    packed_heads: int
    """Query heads that share a tile."""
    decode_rows: int | None = None
    """The rows of a tile, when they are too few to fill vectors. None otherwise."""


def _packed_heads(problem: Problem) -> int:
    return 1 if problem.lists_vary(1, by_query=True) else problem.group


def _decode_rows(problem: Problem, packed_heads: int) -> int | None:
    lines = (problem.q_len, problem.sparsity.q_block if problem.sparsity else problem.q_len)
    rows = [int(queries) * packed_heads for queries in lines if sympy.sympify(queries).is_number]
    return min(rows) if rows and min(rows) <= _MOST_DECODE_ROWS else None


def _uses_bf16_products(problem: Problem) -> bool:
    """Only when bf16 holds the keys and values exactly, as it does fp8."""
    exact = (tensor.dtype == torch.bfloat16 or tensor.dtype.itemsize == 1 for tensor in (problem.key, problem.value))
    return problem.query.dtype == torch.bfloat16 and all(exact)


def _is_exclusive(target: Tensor, grad: Mod, problem: Problem) -> bool:
    """Whether no two query rows add to the same element."""
    scatters = [scatter for scatter in grad.scatters if scatter.target.name == target.name]
    indices = {index.value for index in scatters[0].indices if index.op == "argument"}
    extents = {"b": problem.batch, "h": problem.heads, "q": problem.q_len}
    return len(scatters) == 1 and all(name in indices or size == 1 for name, size in extents.items())


class _Call(Struct):
    def __init__(self, problem: Problem, config: CpuConfig) -> None:
        super().__init__("Call")
        if problem.query.dtype not in _QUERY_DTYPES:
            raise Unsupported(f"the CPU kernels take no {problem.query.dtype} queries")
        self.parameters = Parameters()
        self.lines.append(f"using Real = {'double' if problem.query.dtype == torch.float64 else 'float'};")
        self.constant("kBf16Products", _uses_bf16_products(problem))
        self.constant("kBatchInvariant", problem.batch_invariant)
        self.shape(problem, config)
        self.heads("query", problem.query)
        self.heads("key", problem.key)
        self.heads("value", problem.value)
        self.mod("ScoreFunction", "score_mod", problem.score_mod)
        self.mod("MaskFunction", "mask_mod", problem.mask_mod)
        self.constant("kHasLists", problem.sparsity is not None)
        if problem.sparsity is not None:
            lists = problem.sparsity.by_query
            self.block_list("partial", lists.partial)
            self.block_list("full", lists.full)
        elif problem.mask_mod is not None:
            self.nest(print_bounds(rectangle_tests(problem.mask_mod, Domain.of(problem)), self.parameters), "bounds")

    def shape(self, problem: Problem, config: CpuConfig) -> None:
        lengths = (problem.q_len, problem.kv_len)
        blocks = (problem.sparsity.q_block, problem.sparsity.kv_block) if problem.sparsity else lengths
        sizes = (problem.batch, problem.heads, problem.kv_heads, *lengths, *blocks, config.packed_heads)
        values = [*map(self.parameters.scalar, sizes), self.parameters.scalar(problem.scale, torch.float64)]
        self.member("Shape", "shape", braces(values))

    def heads(self, name: str, tensor: Tensor, *, writes: bool = False) -> None:
        item = ("" if writes else "const ") + cpp_type(tensor.dtype)
        dense = tensor.strides[3] == 1 or tensor.sizes[3] == 1
        declared = f"Heads<{item}, {int(tensor.sizes[3])}, {str(dense).lower()}>"
        self.member(declared, name, self.parameters.strided(tensor, writes=writes))

    def per_row(self, name: str, tensor: Tensor | None, *, writes: bool = False) -> None:
        item = ("" if writes else "const ") + cpp_type(tensor.dtype if tensor else torch.float32)
        self.member(f"PerRow<{item}>", name, self.parameters.strided(tensor, writes=writes) if tensor else "{}")

    def block_list(self, name: str, blocks: BlockList | None) -> None:
        if blocks is None:
            self.member("BlockList<int32_t, int32_t>", name, "{}")
            return
        indices = blocks.indices
        values = [self.parameters.strided(blocks.counts), self.parameters.strided(indices, rank=3)]
        values += map(self.parameters.scalar, (indices.strides[3], indices.sizes[3]))
        self.member(f"BlockList<{cpp_type(blocks.counts.dtype)}, {cpp_type(indices.dtype)}>", name, braces(values))

    def mod(self, struct: str, name: str, mod: Mod | None, targets: tuple[Tensor, ...] = ()) -> None:
        if mod is None:
            self.member("NoMod", name, "{}")
        else:
            self.nest(print_mod(struct, mod, self.parameters, targets), name)

    def score_grad(self, grad: Mod | None, problem: Problem) -> None:
        targets = tuple(dict.fromkeys(scatter.target for scatter in grad.scatters)) if grad else ()
        self.mod("GradFunction", "score_grad", None if grad is None or grad.passes_gradient else grad, targets)
        values = []
        for target in targets:
            assert grad is not None
            extent = 1 + sum((size - 1) * step for size, step in zip(target.sizes, target.strides, strict=True))
            pointer, exclusive = self.parameters.pointer(target, writes=True), _is_exclusive(target, grad, problem)
            values.append(braces([pointer, self.parameters.scalar(extent), str(exclusive).lower()]))
        self.constant("kTargets", len(targets))
        self.member("std::array<Target<Real>, kTargets>", "targets", braces([braces(values)]) if values else "{}")


def forward(call: Forward) -> Recipe:
    problem = call.problem
    packed_heads = _packed_heads(problem)
    config = CpuConfig(packed_heads, _decode_rows(problem, packed_heads))
    struct = _Call(problem, config)
    struct.heads("out", call.out, writes=True)
    struct.per_row("lse_log2", call.lse_log2, writes=True)
    struct.per_row("max_log2", call.max_log2, writes=True)
    if config.decode_rows is None:
        launch = cpp_launch("forward", "strips", "forward<StripWorker, Call>", struct, struct.parameters)
    else:
        struct.constant("kDecodeRows", config.decode_rows)
        launch = cpp_launch("decode", "decode", "forward<DecodeWorker, Call>", struct, struct.parameters)
    return Recipe("cpu", config, (launch,), tile=_SKIPPED_TOGETHER)


def backward(call: Backward) -> Recipe:
    problem = call.problem
    config = CpuConfig(_packed_heads(problem))
    struct = _Call(problem, config)
    struct.heads("out", call.out)
    struct.heads("grad_out", call.grad_out)
    struct.per_row("lse_log2", call.lse_log2)
    struct.per_row("grad_lse_log2", call.grad_lse_log2)
    struct.heads("grad_query", call.grad_query, writes=True)
    struct.heads("grad_key", call.grad_key, writes=True)
    struct.heads("grad_value", call.grad_value, writes=True)
    struct.score_grad(call.score_grad, problem)
    struct.constant("kDeterministic", problem.deterministic and bool(call.score_grad and call.score_grad.scatters))
    return Recipe("cpu", config, (cpp_launch("backward", "backward", "backward<Call>", struct, struct.parameters),))
