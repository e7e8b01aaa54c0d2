"""The lowerings of varlen_attn: flex attention in which each query sees one range of keys.

Packed sequences become one long sequence under a block mask. For decoding, pages and batch invariance, each batch
entry has queries of one sequence instead, and all share the keys.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Max, Min

from flexind import fallbacks
from flexind.lowerings import attention, choice, key_ranges, padding, pages
from flexind.lowerings.attention import Inputs, Saved
from flexind.lowerings.block_lists import sparsity_of
from flexind.lowerings.nodes import named_arguments, traced
from flexind.lowerings.operands import Operands, inline_for_all_sizes, once
from flexind.lowerings.options import Options
from flexind.lowerings.padding import Rows
from flexind.templates.mods.build import argument, load
from flexind.templates.mods.program import Mod
from flexind.templates.mods.ranges import Domain, simplify
from flexind.templates.problem import FEW_QUERIES, LOG2_E, Problem, Unsupported
from flexind.templates.tensor import Size, ceil_div

_INVARIANT_QUERIES = 1, 8
"""Kernels and tiles follow the longest sequence. For invariance on a cache, those up to these lengths go apart."""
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
    max_k: Size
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


@dataclass(frozen=True)
class _Placing:
    """Where a problem has its queries and keys."""

    rows: Rows | None = None
    """None if the queries stay packed."""
    block: int = key_ranges.Q_BLOCK
    """Of keys."""
    pitch: int = 1
    """The blocks from one page to the next."""
    aligned: bool = False
    """Each sequence's keys were moved to the start of a block."""


def forward(options: Options, arguments: dict[str, Any]) -> tuple:
    call = _Call.of(arguments)
    operands = _start(call, options, lse_rank=V.graph.current_node.meta["val"][1].dim())
    options = dataclasses.replace(options, batch_invariant=options.batch_invariant or call.num_splits == 1)
    cache, placing = [call.key, call.value], _Placing()
    if call.block_table is not None:
        page_size = int(operands.sizes.static(call.key.get_size()[1], "the page size"))
        cache, pitch = pages.flatten(operands.sizes, cache)
        placing = _Placing(block=page_size, pitch=pitch)
    inputs = Inputs(*map(_heads_first, (call.query, *cache)))
    if attention.is_empty(operands, inputs):
        out, lse_log2, _ = attention.empty_forward(operands, inputs)
    else:
        extents = [inputs.query.get_size()[2], inputs.key.get_size()[2], call.cu_seq_q.get_size()[0] - 1]
        fallbacks.check_package_inputs(operands.torch_device, not_zero=extents)
        decodes = call.seqused_k is not None and operands.sizes.hint(call.max_q) <= FEW_QUERIES
        if decodes or call.block_table is not None or options.batch_invariant:
            out, lse_log2 = _attend_padded(operands, call, inputs, placing, options)
        else:
            problem = _describe(operands, call, inputs, placing, backward=False)
            out, lse_log2 = attention.lower_forward(operands, problem, options, _TOKENS_FIRST)
    lse = lowering.mul(lowering.squeeze(lse_log2, 0), math.log(2))
    # The state of a dropout that varlen_attn does not have.
    unused = lowering.empty_strided([2], None, dtype=torch.uint64, device=operands.torch_device)
    return _tokens_first(out), lse, unused


def _attend_padded(operands: Operands, call: _Call, inputs: Inputs, placing: _Placing, options: Options) -> tuple:
    """The output and the log-sum-exp, packed again."""
    if options.batch_invariant and call.block_table is None:
        cache = inline_for_all_sizes(padding.align, call.key, call.value, call.cu_seq_k, call.seqused_k, call.max_k)
        inputs, placing = Inputs(inputs.query, *map(_heads_first, cache)), dataclasses.replace(placing, aligned=True)
    offsets = named_arguments(V.graph.current_node)["cu_seq_q"]
    once(("max_q", offsets, call.max_q), lambda: inline_for_all_sizes(padding.check_lengths, call.cu_seq_q, call.max_q))
    results: tuple = ()
    tokens, sequences = call.query.get_size()[0], call.cu_seq_q.get_size()[0] - 1
    for rows, width in _rows(operands, call, options):
        count = FloorDiv(tokens + (width - 1) * sequences, width) if rows.chunked else sequences
        operands, placing = Operands(operands.torch_device), dataclasses.replace(placing, rows=rows)
        query = inline_for_all_sizes(rows.pad, call.query, call.cu_seq_q, count, width)
        problem = _describe(operands, call, dataclasses.replace(inputs, query=query), placing, backward=False)
        padded = attention.lower_forward(operands, problem, options, _TOKENS_FIRST)
        results = inline_for_all_sizes(rows.pack, *padded, call.cu_seq_q, tokens, *results)
    return results


def _rows(operands: Operands, call: _Call, options: Options) -> Iterator[tuple[Rows, Size]]:
    """Those of each problem, and their width."""
    shortest, max_q = 1, call.max_q
    if options.batch_invariant and call.seqused_k is not None:
        for width in _INVARIANT_QUERIES:
            yield Rows(shortest, chunked=False), width
            if operands.sizes.guard(sympy.Le(max_q, width)):
                return
            shortest = width + 1
    chunked = options.batch_invariant or operands.sizes.hint(max_q) > FEW_QUERIES
    yield Rows(shortest, chunked), key_ranges.Q_BLOCK if chunked else Max(max_q, 1)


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
        problem = _describe(operands, call, inputs, _Placing(), backward=True)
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
    for axis, what in enumerate(("tokens",) if call.block_table is None else ("pages", "tokens in a page")):
        extents = [node.get_size()[axis] for node in (call.key, call.value)]
        message = f"varlen_attn's key has {{}} {what}, but its value has {{}}"
        operands.sizes.require(sympy.Eq(*extents), message, *extents)
    sequences = call.cu_seq_q.get_size()[0] - 1
    for name, extra in (("cu_seq_k", 1), ("seqused_k", 0), ("block_table", 0)):
        if (node := getattr(call, name)) is not None:
            message = f"cu_seq_q describes {{}} sequences, but {name} describes {{}}"
            described = node.get_size()[0] - extra
            operands.sizes.require(sympy.Eq(sequences, described), message, sequences, described)


def _heads_first(node: ir.TensorBox) -> ir.TensorBox:
    """(tokens, heads, dim) as (1, heads, tokens, dim)."""
    return lowering.permute(lowering.unsqueeze(node, 0), _TOKENS_FIRST)


def _tokens_first(node: ir.TensorBox) -> ir.TensorBox:
    return lowering.squeeze(lowering.permute(node, _TOKENS_FIRST), 0)


def _describe(operands: Operands, call: _Call, inputs: Inputs, placing: _Placing, *, backward: bool) -> Problem:
    problem, block = attention.describe(operands, inputs, call.scale), placing.block
    left, right = (None if operands.sizes.guard(sympy.Lt(side, 0)) else side for side in call.window_size or (-1, -1))
    longest = Min(Max(call.max_k, 1), problem.kv_len) if placing.aligned else problem.kv_len
    blocks = ceil_div(longest, block) if call.block_table is None else call.key.get_size()[0]
    sizes = (problem.batch, problem.q_len, blocks, left, 0 if call.is_causal else right)
    nodes = named_arguments(V.graph.current_node)
    layout = functools.partial(_layout, placing)
    start, stop, sequence, inverse, *lists = once(
        ("varlen", placing, *sizes, *map(nodes.get, _LAYOUT_ARGUMENTS)),
        lambda: inline_for_all_sizes(layout, *(getattr(call, name) for name in _LAYOUT_ARGUMENTS), *sizes),
    )
    row, key = (argument("b"), argument("q")), argument("kv")
    if inverse is not None:
        own = row[0] if sequence is None else load(operands.bind("sequence", sequence), row[:1])
        key = load(operands.bind("block_of_page", inverse), (own, key // (block * placing.pitch))) * block + key % block
    keep = (load(operands.bind("key_start", start), row) <= key) & (key < load(operands.bind("key_stop", stop), row))
    return dataclasses.replace(
        problem,
        mask_mod=simplify(Mod(keep.node), Domain.of(problem)),
        sparsity=sparsity_of(operands, problem, (key_ranges.Q_BLOCK, block), lists, None, backward=backward),
    )


def _layout(
    placing: _Placing,
    q_offsets: Tensor,
    kv_offsets: Any,
    kv_lengths: Tensor | None,
    table: Tensor | None,
    batch: int,
    q_len: int,
    blocks: int,
    *window: int | None,
) -> tuple[Tensor | None, ...]:
    """Each query's range of keys, each chunk's sequence, the table's inverse, and the four block lists.

    `blocks` is the width of a list, or the pages of the pool. Those need no `kv_offsets`.
    """
    if placing.rows is None:
        sequence, position = key_ranges.packed_rows(q_offsets, q_len)
    else:
        sequence, position = placing.rows.positions(q_offsets, batch, q_len)
    if kv_lengths is None:
        kv_lengths = kv_offsets.diff()
    start, stop = key_ranges.key_ranges(sequence, position, q_offsets.diff(), kv_lengths, *window)
    if table is None:
        first = (padding.block_offsets(kv_lengths) * placing.block if placing.aligned else kv_offsets)[sequence]
        start, stop = start + first, stop + first
        return start, stop, None, None, *key_ranges.block_lists(start, stop, placing.block, blocks)
    inverse = pages.block_of_page(table, *key_ranges.seen(q_offsets.diff(), kv_lengths, *window), placing.block, blocks)
    partial, partial_blocks, full, full_blocks = key_ranges.block_lists(start, stop, placing.block, table.shape[1])
    partial_pages, full_pages = (
        pages.to_pages(table, sequence, each, blocks) * placing.pitch for each in (partial_blocks, full_blocks)
    )
    chunks = sequence.view(batch) if placing.rows and placing.rows.chunked else None
    return start, stop, chunks, inverse, partial, partial_pages, full, full_pages
