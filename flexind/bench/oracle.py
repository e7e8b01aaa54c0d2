"""Attention by the dense formula, in eager PyTorch. In float64 it is what every kernel is held against."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

SCORES_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Call:
    """One attention call. Tensors are (batch, heads, length, head dim); KV heads and a KV batch of 1 are shared."""

    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Callable[..., Tensor] | None = None
    block_mask: BlockMask | None = None
    """Its lists are binding: unlisted blocks are skipped, and full blocks skip its mask_mod."""
    mask_mod: Callable[..., Tensor] | None = None
    """For a call without a block mask."""
    scale: float | None = None
    grad_out: Tensor | None = None
    grad_lse: Tensor | None = None
    captures: tuple[Tensor, ...] = ()
    """The tensors that score_mod closes over and whose gradients are wanted."""

    @property
    def group(self) -> int:
        return self.query.size(1) // max(self.key.size(1), 1)


@dataclass(frozen=True)
class Sample:
    """Some batch entries and KV heads of a call, with all their queries and keys."""

    batches: Sequence[int]
    kv_heads: Sequence[int]
    group: int

    @classmethod
    def whole(cls, call: Call) -> Sample:
        return cls(range(call.query.size(0)), range(call.key.size(1)), call.group)

    @classmethod
    def corners(cls, call: Call) -> Sample:
        """The first and last of each, unless a gradient sums over the rest."""
        batch, kv_heads = call.query.size(0), call.key.size(1)
        if call.grad_out is not None and (call.captures or call.key.size(0) != batch):
            return cls.whole(call)
        return cls(sorted({0, batch - 1}), sorted({0, kv_heads - 1}), call.group)

    def of_queries(self, tensor: Tensor) -> Tensor:
        heads = [head * self.group + member for head in self.kv_heads for member in range(self.group)]
        return tensor[:, heads][list(self.batches)]

    def of_keys(self, tensor: Tensor) -> Tensor:
        heads = tensor[:, list(self.kv_heads)]
        return heads if tensor.size(0) == 1 else heads[list(self.batches)]


@dataclass(frozen=True)
class Results:
    """What a call yields. The statistics use the natural logarithm, and are -inf for a row with no keys."""

    out: Tensor | None = None
    lse: Tensor | None = None
    max_score: Tensor | None = None
    grad_query: Tensor | None = None
    grad_key: Tensor | None = None
    grad_value: Tensor | None = None
    grad_captures: Sequence[Tensor] = field(default_factory=tuple)

    def named(self) -> dict[str, Tensor]:
        fields = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return fields | {f"grad_captures[{place}]": grad for place, grad in enumerate(self.grad_captures)}


def evaluate(call: Call, sample: Sample | None = None, *, widen: bool = True) -> Results:
    """Computes the sampled part of `call` a few million scores at a time, in float64 or else in its own dtypes."""
    dtype = torch.float64 if widen else call.query.dtype
    sample = sample or Sample.whole(call)
    query = sample.of_queries(call.query.detach()).to(dtype)
    key, value = (sample.of_keys(tensor.detach().to(call.query.dtype)).to(dtype) for tensor in (call.key, call.value))
    incoming = [None if grad is None else sample.of_queries(grad) for grad in (call.grad_out, call.grad_lse)]
    training = any(grad is not None for grad in incoming)
    stand_ins = [_widened(tensor.detach(), widen).requires_grad_() for tensor in call.captures]
    mode = _ModMode(widen, dict(zip(map(id, call.captures), stand_ins, strict=True)))
    results = _empty_results(query, value)
    sums = [torch.zeros_like(tensor, dtype=torch.float64) for tensor in (query, key, value, *stand_ins) if training]

    for tile in _tiles(call, sample, mode):
        places: tuple[Any, ...] = (tile.queries, tile.keys, tile.keys)
        parts = [tensor[at].requires_grad_() for tensor, at in zip((query, key, value), places, strict=True)]
        with torch.set_grad_enabled(training):
            outputs = _attend(call, tile, mode, *parts)
        for result, output in zip(results, outputs, strict=True):
            result[tile.queries] = output.detach()
        if training:
            used = [(y, dy[tile.queries].to(dtype)) for y, dy in zip(outputs, incoming, strict=False) if dy is not None]
            ys, dys = zip(*used, strict=True)
            grads = torch.autograd.grad(ys, [*parts, *stand_ins], dys, materialize_grads=True)
            for total, at, grad in zip(sums, places + (...,) * len(stand_ins), grads, strict=True):
                total[at] += grad
    return Results(*results, sums[0], sums[1], sums[2], sums[3:]) if training else Results(*results)


def dense_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """A stand-in for `flex_attention` inside a model, on any device. Autograd keeps every score, so keep it small."""
    call = Call(query, key.to(query.dtype), value.to(query.dtype), score_mod, block_mask, scale=scale)
    mode = _ModMode(False, {})
    out, lse, _ = _empty_results(query, value)
    for tile in _tiles(call, Sample.whole(call), mode):
        parts = query[tile.queries], call.key[tile.keys], call.value[tile.keys]
        out[tile.queries], lse[tile.queries], _ = _attend(call, tile, mode, *parts)
    return (out, lse) if return_lse else out


@dataclass(frozen=True)
class _Tile:
    """Some queries of one GQA group, and the keys that any of them sees."""

    queries: tuple[int, slice, slice]
    keys: tuple[int, int, Tensor]
    """Both index the sampled tensors."""
    indices: tuple[Tensor, Tensor, Tensor, Tensor]
    """The b, h, q_idx and kv_idx that mods see. They broadcast to (group, queries, keys)."""
    keep: Tensor


def _tiles(call: Call, sample: Sample, mode: _ModMode) -> Iterator[_Tile]:
    q_len, kv_len, group, device = call.query.size(2), call.key.size(2), call.group, call.query.device
    step = max(1, SCORES_AT_ONCE // max(1, group * kv_len))
    every_key = torch.arange(kv_len, device=device)
    pairs = itertools.product(enumerate(sample.batches), enumerate(sample.kv_heads), range(0, q_len, step))
    for (batch_place, batch), (head_place, kv_head), start in pairs:
        b = torch.tensor(batch, device=device)
        h = torch.arange(kv_head * group, (kv_head + 1) * group, device=device)[:, None, None]
        q_idx = torch.arange(start, min(start + step, q_len), device=device)[:, None]
        keep = _kept(call, mode, (b, h, q_idx, every_key))
        kv_idx = every_key[keep.flatten(0, 1).any(0)]
        if len(kv_idx):
            queries = batch_place, slice(head_place * group, (head_place + 1) * group), slice(start, start + step)
            keys = batch_place if call.key.size(0) > 1 else 0, head_place, kv_idx
            yield _Tile(queries, keys, (b, h, q_idx, kv_idx), keep[..., kv_idx])


def _kept(call: Call, mode: _ModMode, indices: tuple[Tensor, ...]) -> Tensor:
    _, h, q_idx, kv_idx = indices
    mask, mask_mod = call.block_mask, call.mask_mod
    partial = torch.ones(len(h), len(q_idx), len(kv_idx), dtype=torch.bool, device=h.device)
    keep = ~partial
    if mask is not None:
        mask_mod = mask.mask_mod
        if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
            keep = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, mask.BLOCK_SIZE, indices)
        partial = _listed(mask.kv_num_blocks, mask.kv_indices, mask.BLOCK_SIZE, indices) & ~keep
    if mask_mod is None:
        return keep | partial
    return keep.masked_scatter(partial, _apply(mask_mod, mode, partial, indices).bool())


def _listed(counts: Tensor, blocks: Tensor, block_size: tuple[int, int], indices: tuple[Tensor, ...]) -> Tensor:
    """Whether each score lies in a block of the list."""
    b, h, q_idx, kv_idx = indices
    line = b % counts.size(0), h[..., 0] % counts.size(1), q_idx[:, 0] // block_size[0]
    unlisted = math.ceil(len(kv_idx) / block_size[1])
    valid = torch.arange(blocks.size(-1), device=blocks.device) < counts[line][..., None]
    entries = torch.where(valid, blocks[line].long(), unlisted).clamp(max=unlisted)
    grid = valid.new_zeros(*valid.shape[:2], unlisted + 1).scatter(-1, entries, True)
    return grid[..., kv_idx // block_size[1]]


def _attend(call: Call, tile: _Tile, mode: _ModMode, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = parts
    scores = query @ key.mT * (query.size(-1) ** -0.5 if call.scale is None else call.scale)
    if call.score_mod is not None:
        modified = _apply(call.score_mod, mode, tile.keep, (scores, *tile.indices))
        scores = scores.masked_scatter(tile.keep, modified.to(scores.dtype))
    scores = scores.masked_fill(~tile.keep, -math.inf)
    largest = scores.amax(-1)
    no_keys = largest == -math.inf
    scores = scores.masked_fill(no_keys[..., None], 0)
    out = scores.softmax(-1).masked_fill(no_keys[..., None], 0) @ value
    return out, scores.logsumexp(-1).masked_fill(no_keys, -math.inf), largest


def _apply(mod: Callable[..., Tensor], mode: _ModMode, where: Tensor, arguments: Sequence[Tensor]) -> Tensor:
    """Runs a mod on the chosen scores only: on the others it may index out of range or yield NaN."""
    chosen = where.nonzero(as_tuple=True)
    if not len(chosen[0]):
        return torch.empty(0, device=where.device)
    columns = [argument.expand(where.shape)[chosen] for argument in arguments]

    def scalar_mod(*scalars: Tensor) -> Tensor:
        with mode:
            return torch.as_tensor(mod(*scalars)).to(where.device).reshape(())

    return torch.vmap(scalar_mod)(*columns)


class _ModMode(TorchFunctionMode):
    """Swaps the tensors that a mod closes over for float64 or differentiable ones, and lets vmap index them."""

    def __init__(self, widen: bool, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.widen = widen
        self.stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda t: self.stand_ins.get(id(t), t), (args, kwargs or {}))
        if func is Tensor.__getitem__:
            return _widened(_index(*args), self.widen)
        return func(*args, **kwargs)


def _index(tensor: Tensor, index: Any) -> Tensor:
    """Python reads a 0-d index as an int, which vmap cannot do. As a 1-d index it adds one dimension of size 1."""
    items = index if isinstance(index, tuple) else (index,)
    scalars = [isinstance(item, Tensor) and item.ndim == 0 for item in items]
    shape = tensor[tuple(0 if scalar else item for item, scalar in zip(items, scalars, strict=True))].shape
    vectors = (item.long()[None] if scalar else item for item, scalar in zip(items, scalars, strict=True))
    return tensor[tuple(vectors)].reshape(shape)


def _widened(tensor: Tensor, widen: bool) -> Tensor:
    return tensor.double() if widen and tensor.is_floating_point() else tensor


def _empty_results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = query.shape[:3]
    return query.new_zeros(*rows, value.size(3)), query.new_full(rows, -math.inf), query.new_full(rows, -math.inf)
