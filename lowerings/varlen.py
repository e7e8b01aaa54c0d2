"""The lowerings of varlen_attn: flex attention in which each query sees one range of keys.

Packed sequences become one long sequence under a block mask. When decoding from a cache, each sequence is a batch entry
of its own instead, padded to `max_q` queries, and all share the keys.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from flexind import fallbacks
from flexind.lowerings import attention, choice, key_ranges
from flexind.lowerings.attention import Inputs, Saved
from flexind.lowerings.block_lists import sparsity_of
from flexind.lowerings.nodes import named_arguments, traced
from flexind.lowerings.operands import Operands, inline, inline_for_all_sizes, once
from flexind.lowerings.options import Options
from flexind.templates.mods.build import argument, load
from flexind.templates.mods.program import Mod
from flexind.templates.mods.ranges import Domain, simplify
from flexind.templates.problem import FEW_QUERIES, LOG2_E, Problem, Unsupported
from flexind.templates.tensor import Size

_KV_BLOCK = 128
_TOKENS_FIRST = (0, 2, 1, 3)
_LAYOUT_ARGUMENTS = ("cu_seq_q", "cu_seq_k", "seqused_k", "block_table")


@dataclass(frozen=True)
class _Call:
    """The arguments of both operators. Older torch lacks the last three."""

    query: ir.TensorBox
    key: ir.TensorBox
    value: ir.TensorBox
    cu_seq_q: ir.TensorBox
    cu_seq_k: ir.TensorBox | None
    max_q: Size
    is_causal: bool
    scale: float | None
    window_size: list[Size] | None
    seqused_k: ir.TensorBox | None
    block_table: ir.TensorBox | None
    num_splits: int | None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> _Call:
        values: list[Any] = [arguments.get(field.name) for field in dataclasses.fields(cls)]
        return cls(*values)


def forward(options: Options, arguments: dict[str, Any]) -> tuple:
    call = _Call.of(arguments)
    operands = _start(call, options, lse_rank=V.graph.current_node.meta["val"][1].dim())
    decodes = call.seqused_k is not None and operands.sizes.hint(call.max_q) <= FEW_QUERIES
    padded = decodes or call.block_table is not None or call.num_splits == 1
    inputs = Inputs(*map(_heads_first, (call.query, call.key, call.value)))
    if attention.is_empty(operands, inputs):
        out, lse_log2, _ = attention.empty_forward(operands, inputs)
    else:
        extents = [inputs.query.get_size()[2], inputs.key.get_size()[2], call.cu_seq_q.get_size()[0] - 1]
        fallbacks.check_package_inputs(operands.torch_device, not_zero=extents)
        if padded:
            inputs = dataclasses.replace(inputs, query=inline(_pad, call.query, call.cu_seq_q, call.max_q))
        problem = _describe(operands, call, inputs, padded=padded, backward=False)
        out, lse_log2 = attention.lower_forward(operands, problem, options, _TOKENS_FIRST)
        if padded:
            out, lse_log2 = inline(_pack, out, lse_log2, call.cu_seq_q, call.query.get_size()[0])
    lse = lowering.mul(lowering.squeeze(lse_log2, 0), math.log(2))
    # The state of a dropout that varlen_attn does not have.
    unused = lowering.empty_strided([2], None, dtype=torch.uint64, device=operands.torch_device)
    return _tokens_first(out), lse, unused


def backward(options: Options, arguments: dict[str, Any]) -> tuple:
    call = _Call.of(arguments)
    operands = _start(call, options, lse_rank=len(arguments["lse"].get_size()))
    inputs = Inputs(*map(_heads_first, (call.query, call.key, call.value)))
    if attention.is_empty(operands, inputs):
        grads = attention.empty_backward(operands, inputs)
    else:
        grad_lse = arguments.get("grad_lse")
        saved = Saved(
            _heads_first(arguments["out"]),
            lowering.unsqueeze(lowering.mul(arguments["lse"], LOG2_E), 0),
            _heads_first(arguments["grad_out"]),
            None if grad_lse is None else lowering.unsqueeze(lowering.mul(grad_lse, math.log(2)), 0),
        )
        problem = _describe(operands, call, inputs, padded=False, backward=True)
        grads = attention.lower_backward(operands, problem, options, saved, None, [_TOKENS_FIRST] * 3)
    return tuple(map(_tokens_first, grads))


def _start(call: _Call, options: Options, lse_rank: int) -> Operands:
    operands = Operands(call.query.get_device_or_error())
    query, key, value = (traced(named_arguments(V.graph.current_node)[name]) for name in ("query", "key", "value"))
    queries = operands.sizes.hint(call.max_q)
    choice.check(choice.Candidate(query, key, value, trains=not V.graph.is_inference, max_q=queries), options)
    if lse_rank != 2:
        raise Unsupported("this build of torch pads varlen_attn's log-sum-exp to the longest sequence")
    for name, cache in (("key", key), ("value", value)):
        if cache.dtype != query.dtype and not (cache.is_floating_point() and cache.element_size() == 1):
            raise ValueError(f"varlen_attn's {name} must be {query.dtype} as its query is, or fp8, not {cache.dtype}")
    _check_layout(operands, call)
    return operands


def _check_layout(operands: Operands, call: _Call) -> None:
    if call.block_table is not None and call.seqused_k is None:
        raise ValueError("varlen_attn's block_table needs seqused_k")
    if call.block_table is None and call.cu_seq_k is None:
        raise ValueError("varlen_attn needs cu_seq_k or a block_table")
    for name in _LAYOUT_ARGUMENTS:
        if (node := getattr(call, name)) is not None and node.get_dtype() not in (torch.int32, torch.int64):
            raise ValueError(f"varlen_attn's {name} must hold int32 or int64, not {node.get_dtype()}")
    sequences = call.cu_seq_q.get_size()[0] - 1
    for name, extra in (("cu_seq_k", 1), ("seqused_k", 0), ("block_table", 0)):
        if (node := getattr(call, name)) is not None:
            message = f"cu_seq_q describes {{}} sequences, but {name} describes {{}}"
            described = node.get_size()[0] - extra
            operands.sizes.require(sympy.Eq(sequences, described), message, sequences, described)


def _heads_first(node: ir.TensorBox) -> ir.TensorBox:
    """(tokens, heads, dim) or (pages, page size, heads, dim), as (1, heads, tokens, dim)."""
    *tokens, heads, dim = node.get_size()
    return lowering.permute(lowering.view(node, [1, sympy.prod(tokens), heads, dim]), _TOKENS_FIRST)


def _tokens_first(node: ir.TensorBox) -> ir.TensorBox:
    return lowering.squeeze(lowering.permute(node, _TOKENS_FIRST), 0)


def _pad(query: Tensor, offsets: Tensor, longest: int) -> Tensor:
    token = offsets[:-1, None] + torch.arange(longest, device=query.device)
    return query[token.clamp(max=query.shape[0] - 1)].transpose(1, 2)


def _pack(out: Tensor, lse: Tensor, offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    sequence, position = key_ranges.packed_rows(offsets, tokens)
    out, lse = (padded[sequence, :, position.clamp(min=0)].transpose(1, 2) for padded in (out, lse))
    inside = position[:, None] >= 0
    return torch.where(inside[..., None], out, 0), torch.where(inside, lse, -math.inf)


def _describe(operands: Operands, call: _Call, inputs: Inputs, *, padded: bool, backward: bool) -> Problem:
    problem = attention.describe(operands, inputs, call.scale)
    paged = call.block_table is not None
    block = int(operands.sizes.static(call.key.get_size()[1], "the page size")) if paged else _KV_BLOCK
    left, right = (None if operands.sizes.guard(sympy.Lt(side, 0)) else side for side in call.window_size or (-1, -1))
    sizes = (problem.q_len, problem.kv_len, left, 0 if call.is_causal else right)
    nodes = named_arguments(V.graph.current_node)
    layout = functools.partial(_layout, padded, block)
    start, stop, blocks, *lists = once(
        ("varlen", padded, block, *sizes, *map(nodes.get, _LAYOUT_ARGUMENTS)),
        lambda: inline_for_all_sizes(layout, *(getattr(call, name) for name in _LAYOUT_ARGUMENTS), *sizes),
    )
    row, key = (argument("b"), argument("q")), argument("kv")
    if paged:
        key = load(operands.bind("block_of_page", blocks), (row[0], key // block)) * block + key % block
    keep = (load(operands.bind("key_start", start), row) <= key) & (key < load(operands.bind("key_stop", stop), row))
    return dataclasses.replace(
        problem,
        mask_mod=simplify(Mod(keep.node), Domain.of(problem)),
        sparsity=sparsity_of(operands, problem, (key_ranges.Q_BLOCK, block), lists, None, backward=backward),
        batch_invariant=call.num_splits == 1,
    )


def _layout(
    padded: bool,
    block: int,
    q_offsets: Tensor,
    kv_offsets: Any,
    kv_lengths: Tensor | None,
    table: Tensor | None,
    q_len: int,
    kv_len: int,
    *window: int | None,
) -> tuple[Tensor | None, ...]:
    """Each query's range of keys, the table's inverse, and the four block lists. Pages need no `kv_offsets`."""
    sequence, position = (key_ranges.padded_rows if padded else key_ranges.packed_rows)(q_offsets, q_len)
    if kv_lengths is None:
        kv_lengths = kv_offsets.diff()
    start, stop = key_ranges.key_ranges(sequence, position, q_offsets.diff(), kv_lengths, *window)
    if table is None:
        start, stop = start + kv_offsets[sequence], stop + kv_offsets[sequence]
        return start, stop, None, *key_ranges.block_lists(start, stop, block, (kv_len + block - 1) // block)
    partial, partial_blocks, full, full_blocks = key_ranges.block_lists(start, stop, block, table.shape[1])
    partial_pages, full_pages = (key_ranges.to_pages(blocks, table) for blocks in (partial_blocks, full_blocks))
    inverse = key_ranges.block_of_page(table, kv_lengths, block, kv_len // block)
    return start, stop, inverse, partial, partial_pages, full, full_pages
