"""One set of block lists for each GQA group whose heads have their own, so that its keys are still read once.

The group visits every block that any of its heads lists. What each head's lists say of a block joins the mask_mod.
"""

from __future__ import annotations

from dataclasses import replace

import torch
import triton
import triton.language as tl

from flexind.templates.entry import view
from flexind.templates.launch import Pointer, Scalar
from flexind.templates.lists import FULL, UNLISTED, append, list_row, lists_of, spread, under_states
from flexind.templates.mods.build import argument, load
from flexind.templates.mods.program import INDICES, Mod
from flexind.templates.portable.errors import BAD_BLOCK, Errors, checked_launch, report
from flexind.templates.problem import BlockList, BlockLists, Problem, Sparsity
from flexind.templates.steps import Steps
from flexind.templates.tensor import Tensor, ceil_div

_AT_ONCE = tl.constexpr(1024)


@triton.jit
def unite(
    lists: tl.tuple,
    states: tl.tensor,
    counts: tl.tuple,
    indices: tl.tuple,
    kv_heads: tl.tensor,
    lines: tl.tensor,
    blocks: tl.tensor,
    group: tl.constexpr,
    errors: Errors,
) -> None:
    place = tl.program_id(0)
    b, first_head, row = place // lines // kv_heads, place // lines % kv_heads * group, place % lines
    bad = b < 0
    for member in range(group):
        h = first_head + member
        bad |= spread(lists, b, h, row, list_row(states, b, h, row), blocks)
    tl.debug_barrier()
    partial, full = tl.zeros_like(b), tl.zeros_like(b)
    for start in range(0, blocks, _AT_ONCE):
        block = start + tl.arange(0, _AT_ONCE)
        some, every = block < 0, block < blocks
        for member in range(group):
            state = tl.load(list_row(states, b, first_head + member, row) + block, block < blocks, other=UNLISTED)
            some, every = some | (state != UNLISTED), every & (state == FULL)
        partial = append(indices[0] + place.to(tl.int64) * blocks, partial, block, some & ~every)
        full = append(indices[1] + place.to(tl.int64) * blocks, full, block, every)
    tl.store(counts[0] + place, partial)
    tl.store(counts[1] + place, full)
    report(errors, tl.where(bad, BAD_BLOCK, 0))


def with_group_lists(problem: Problem) -> tuple[Problem, Steps]:
    """The same problem with lists whose second axis is the KV head, and the launch that fills them."""
    sparsity = problem.sparsity
    if sparsity is None or problem.group == 1 or not problem.lists_vary(1, by_query=True):
        return problem, Steps()
    lines, blocks = ceil_div(problem.q_len, sparsity.q_block), ceil_div(problem.kv_len, sparsity.kv_block)
    states = Tensor.contiguous("head_states", torch.int8, (problem.batch, problem.heads, lines, blocks))
    sizes = (problem.batch, problem.kv_heads, lines)
    counts = [Tensor.contiguous(f"group_{kind}_counts", torch.int32, sizes) for kind in ("partial", "full")]
    indices = [Tensor.contiguous(f"group_{kind}", torch.int32, (*sizes, blocks)) for kind in ("partial", "full")]
    tree = {
        "lists": lists_of(problem, by_query=True),
        "states": view(states, problem.sizes, writes=True),
        "counts": tuple(Pointer(tensor, writes=True) for tensor in counts),
        "indices": tuple(Pointer(tensor, writes=True) for tensor in indices),
        "kv_heads": Scalar(problem.kv_heads),
        "lines": Scalar(lines),
        "blocks": Scalar(blocks),
        "group": problem.group,
    }
    steps = checked_launch("decode_lists", unite, tree, counts[0].numel, possible=True, deferred=False, shared=True)
    united = replace(sparsity, by_query=BlockLists(*map(BlockList, counts, indices)), by_key=None)
    mask = _mask_with_states(problem.mask_mod, sparsity, states)
    return replace(problem, sparsity=united, mask_mod=mask), steps + Steps((), (states, *counts, *indices))


def _mask_with_states(mask: Mod | None, sparsity: Sparsity, states: Tensor) -> Mod:
    b, h, q, kv = map(argument, INDICES)
    state = load(states, (b, h, q // sparsity.q_block, kv // sparsity.kv_block))
    return under_states(mask, state)
