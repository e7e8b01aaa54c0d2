"""Edits flex_attention's nodes in the joint graph."""

from __future__ import annotations

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from flexind.lowerings.nodes import positional, splice

# flex_attention without a BlockMask passes one block of this size.
NO_MASK_BLOCK = 1 << 30


def fill_trivial_lists(graph: fx.Graph) -> None:
    """With no mask, torch builds one-block lists in several kernels, and saves them. Only stock's kernels read them."""
    operators = (torch.ops.higher_order.flex_attention, 4), (torch.ops.higher_order.flex_attention_backward, 9)
    for operator, place in operators:
        for node in graph.find_nodes(op="call_function", target=operator):
            block_mask = list(positional(node)[place])
            if block_mask[-3:-1] != [NO_MASK_BLOCK] * 2:
                continue
            for counts in (2, 6):
                if block_mask[counts] is not None:
                    block_mask[counts : counts + 2] = splice(node, _one_block, *block_mask[counts : counts + 2])
                    for constant in block_mask[counts : counts + 2]:
                        # The partitioner would save even a constant, and so make the forward write it.
                        constant.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.update_arg(place, tuple(block_mask))
    graph.eliminate_dead_code()


def _one_block(counts: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    lists = (counts, 1), (indices, 0)
    return tuple(torch.full(like.shape, value, dtype=like.dtype, device=like.device) for like, value in lists)
