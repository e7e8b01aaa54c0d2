"""A decoder shaped like Llama: RMS norms, rotary positions, grouped-query attention and a gated MLP."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from flexind.bench.patterns import Shape

type Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes and gives (batch, head, position, dim)."""
type Cache = tuple[Tensor, Tensor]
"""Keys and values, as (batch, position, head, dim)."""

_MLP_WIDTHS = 4
_VOCABULARY_WIDTHS = 16
_ROTARY_BASE = 500_000


class Llama(nn.Module):
    """With 32 heads of dim 64 it is 2048 wide, has 32,768 tokens, and 16 layers make 1.04 billion parameters."""

    def __init__(self, shape: Shape, layers: int) -> None:
        super().__init__()
        width = shape.heads * shape.qk_dim
        self.vocabulary = _VOCABULARY_WIDTHS * width
        self.embedding = nn.Embedding(self.vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.layers = nn.ModuleList(_Layer(shape, width) for _ in range(layers))
        self.norm = nn.RMSNorm(width)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, caches: Sequence[Cache] = ()) -> Tensor:
        """The logits. With caches, new keys and values are written at `positions`, and attention reads it all."""
        hidden = self.embedding(tokens)
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, positions, attend, caches[number] if caches else None)
        return functional.linear(self.norm(hidden), self.embedding.weight)


class _Layer(nn.Module):
    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        self.heads = shape.heads, shape.kv_heads, shape.kv_heads
        self.widths = width, shape.kv_heads * shape.qk_dim, shape.kv_heads * shape.v_dim
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, sum(self.widths), bias=False)
        self.out = nn.Linear(shape.heads * shape.v_dim, width, bias=False)
        self.gate_and_up = nn.Linear(width, 2 * _MLP_WIDTHS * width, bias=False)
        self.down = nn.Linear(_MLP_WIDTHS * width, width, bias=False)

    def forward(self, hidden: Tensor, positions: Tensor, attend: Attend, cache: Cache | None) -> Tensor:
        parts = self.qkv(self.attention_norm(hidden)).split(self.widths, -1)
        query, key, value = (part.unflatten(-1, (heads, -1)) for part, heads in zip(parts, self.heads, strict=True))
        query, key = _rotated(query, positions), _rotated(key, positions)
        if cache is not None:
            entries = torch.arange(len(positions), device=positions.device)[:, None]
            cache[0][entries, positions], cache[1][entries, positions] = key, value
            key, value = cache
        attended = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(hidden)).chunk(2, -1)
        return hidden + self.down(functional.silu(gate) * up)


def _rotated(heads: Tensor, positions: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, -1)
    pairs = first.size(-1)
    angles = positions[..., None, None] * _ROTARY_BASE ** (torch.arange(pairs, device=heads.device) / -pairs)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
