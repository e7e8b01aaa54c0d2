"""The one description of attention that every front door yields and every template reads."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from flexind.templates.device import Device
from flexind.templates.mods.program import Mod
from flexind.templates.tensor import Size, Sizes, Tensor

LOG2_E = math.log2(math.e)
"""Turns a natural logarithm, or an exponent of e, into base 2."""
LARGEST_HEAD_DIM = 512
"""Of the GPU kernels."""
FEW_QUERIES = 64
"""A forward with no more queries than this is a decoding step."""
_GROWN_KEYS = 1 << 15


def score_dtype(query: torch.dtype) -> torch.dtype:
    return torch.float64 if query == torch.float64 else torch.float32


class Unsupported(Exception):
    """The call lies outside what we can compile. The message tells the user why."""


@dataclass(frozen=True)
class BlockList:
    """For each line of blocks, the blocks that it meets. Integer tensors, broadcast to the problem by stride 0."""

    counts: Tensor
    """(batch, query heads, lines)"""
    indices: Tensor
    """(batch, query heads, lines, entries), in any order. There may be fewer entries than blocks in a line."""


@dataclass(frozen=True)
class BlockLists:
    """Binding: a block in neither list is skipped, and a full block skips the mask_mod."""

    partial: BlockList
    full: BlockList | None


@dataclass(frozen=True)
class Sparsity:
    q_block: int
    kv_block: int
    by_query: BlockLists
    by_key: BlockLists | None
    """The transpose of `by_query`. A backward always has it."""


@dataclass(frozen=True)
class Problem:
    """Tensors are (batch, heads, length, head dim). Head counts and lengths are never zero."""

    device: Device
    sizes: Sizes
    query: Tensor
    key: Tensor
    """Its batch is the query's: a shared one has stride 0. So has the value's."""
    value: Tensor
    scale: float
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    sparsity: Sparsity | None = None
    """None: every block is partial."""
    deterministic: bool = False
    """Gradients must repeat bit for bit."""
    allow_tf32: bool = False
    batch_invariant: bool = False
    """A sequence's output must not depend on what else is in its batch, not even in its last bit."""
    centred: bool = False
    """The score_mod subtracts each row's largest bias, so no row's log-sum-exp is too large for fp32 to resolve."""

    @property
    def batch(self) -> Size:
        return self.query.sizes[0]

    @property
    def heads(self) -> Size:
        return self.query.sizes[1]

    @property
    def kv_heads(self) -> Size:
        return self.key.sizes[1]

    @property
    def q_len(self) -> Size:
        return self.query.sizes[2]

    @property
    def kv_len(self) -> Size:
        return self.key.sizes[2]

    @property
    def expected_keys(self) -> int:
        """The length to tune for. A dynamic one tends to start short, and a wrong guess costs long ones far more."""
        first = self.sizes.hint(self.kv_len)
        bounds = first, *(1 << bits for bits in range(_GROWN_KEYS.bit_length()))
        return next((keys for keys in bounds if self.sizes.known(self.kv_len <= keys)), max(first, _GROWN_KEYS))

    @property
    def group(self) -> int:
        """Query heads to a KV head. It is static, as the head dims are."""
        return self.sizes.hint(self.heads) // self.sizes.hint(self.kv_heads)

    @property
    def qk_dim(self) -> int:
        return int(self.query.sizes[3])

    @property
    def v_dim(self) -> int:
        return int(self.value.sizes[3])

    @property
    def blocks(self) -> tuple[int | None, int | None]:
        """The BlockMask's block of queries and of keys."""
        return (self.sparsity.q_block, self.sparsity.kv_block) if self.sparsity else (None, None)

    def block_lists(self, *, by_query: bool) -> tuple[BlockList, ...]:
        """Empty, (partial,) or (partial, full)."""
        if self.sparsity is None:
            return ()
        lists = self.sparsity.by_query if by_query else self.sparsity.by_key
        assert lists is not None
        return (lists.partial,) if lists.full is None else (lists.partial, lists.full)

    def lists_vary(self, axis: int, *, by_query: bool) -> bool:
        """Whether the block lists differ along an axis: 0 for batch, 1 for heads."""
        tensors = (t for listed in self.block_lists(by_query=by_query) for t in (listed.counts, listed.indices))
        return any(tensor.sizes[axis] != 1 and tensor.strides[axis] != 0 for tensor in tensors)


@dataclass(frozen=True)
class Forward:
    """A row with no keys gets a zero output, and -inf in both statistics."""

    problem: Problem
    out: Tensor
    lse_log2: Tensor
    """(batch, heads, q_len), fp32."""
    max_log2: Tensor | None = None


@dataclass(frozen=True)
class Backward:
    """The recipe writes every element of the three gradients. Those of key and value have the query's batch."""

    problem: Problem
    out: Tensor
    lse_log2: Tensor
    grad_out: Tensor
    grad_lse_log2: Tensor | None
    score_grad: Mod | None
    """From "score" and "grad" (of the modified score) to the gradient of the score. None with no score_mod."""
    grad_query: Tensor
    grad_key: Tensor
    grad_value: Tensor
