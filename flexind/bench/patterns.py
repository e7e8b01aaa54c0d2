"""The masks and score mods that a workload can name. Queries are the last positions of the keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

SHORTEST_DOCUMENT = 8


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    qk_dim: int
    v_dim: int


@dataclass(frozen=True)
class Pattern:
    mask_mod: Callable[..., Tensor] | None = None
    per_batch: bool = False
    score_mod: Callable[..., Tensor] | None = None
    trainable: tuple[Tensor, ...] = ()
    page_size: int | None = None
    cache_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Term:
    kind: str
    size: int

    def pattern(self, shape: Shape) -> Pattern:
        """Tensors are made on the default device."""
        return _KINDS[self.kind][0](shape, self.size)


def parse_term(text: str) -> Term:
    kind, _, size = text.partition(":")
    if kind not in _KINDS or bool(size) != bool(_KINDS[kind][1]) or (size and not (size.isdigit() and int(size))):
        raise ValueError(f"cannot read {text!r}: the masks and mods are {', '.join(term_syntax())}")
    return Term(kind, int(size or 0))


def term_syntax() -> list[str]:
    return [f"{kind}:{size}" if size else kind for kind, (_, size) in _KINDS.items()]


def _position(shape: Shape) -> Callable[[Tensor], Tensor]:
    cached = shape.kv_len - shape.q_len
    return (lambda q: q + cached) if cached else (lambda q: q)


def _causal(shape: Shape, _: int) -> Pattern:
    at = _position(shape)
    return Pattern(lambda b, h, q, kv: at(q) >= kv)


def _window(shape: Shape, keys: int) -> Pattern:
    at = _position(shape)
    return Pattern(lambda b, h, q, kv: (at(q) >= kv) & (at(q) - kv < keys))


def _prefix(shape: Shape, keys: int) -> Pattern:
    at = _position(shape)
    return Pattern(lambda b, h, q, kv: (at(q) >= kv) | (kv < keys))


def _docs(shape: Shape, mean_length: int) -> Pattern:
    at = _position(shape)
    lengths = torch.empty(shape.kv_len // SHORTEST_DOCUMENT + 1, device="cpu")
    lengths.exponential_(1 / mean_length, generator=torch.Generator().manual_seed(0))
    ends = lengths.long().clamp(min=SHORTEST_DOCUMENT).cumsum(0).to(torch.get_default_device())
    document = torch.searchsorted(ends, torch.arange(shape.kv_len), right=True)
    return Pattern(lambda b, h, q, kv: document[at(q)] == document[kv])


def _of_lengths(shape: Shape, quantile: Callable[[Tensor], Tensor]) -> Pattern:
    """Sequences that have such shares of the keys."""
    generator = torch.Generator().manual_seed(0)
    # The middle of each of `batch` equal slices of the range, so that the total work is the distribution's mean.
    shares = (torch.randperm(shape.batch, generator=generator, device="cpu") + 0.5) / shape.batch
    lengths = (shape.kv_len * quantile(shares)).ceil().long().to(torch.get_default_device())
    return Pattern(lambda b, h, q, kv: kv < lengths[b], per_batch=True)


def _padded(shape: Shape, _: int) -> Pattern:
    return _of_lengths(shape, lambda share: (1 + 7 * share) / 8)


def _long_tail(shape: Shape, _: int) -> Pattern:
    return _of_lengths(shape, lambda share: (torch.special.ndtri(share) - torch.special.ndtri(share.max())).exp())


def _natten(shape: Shape, side: int) -> Pattern:
    at, width, reach = _position(shape), math.isqrt(shape.kv_len), side // 2

    def near(query: Tensor, key: Tensor) -> Tensor:
        return (query.clamp(reach, width - 1 - reach) - key).abs() <= reach

    return Pattern(lambda b, h, q, kv: near(at(q) // width, kv // width) & near(at(q) % width, kv % width))


def _alibi(shape: Shape, _: int) -> Pattern:
    at = _position(shape)
    slope = torch.exp2(-8 * torch.arange(1, shape.heads + 1) / shape.heads)
    return Pattern(score_mod=lambda score, b, h, q, kv: score + slope[h] * (kv - at(q)))


def _softcap(_: Shape, cap: int) -> Pattern:
    return Pattern(score_mod=lambda score, b, h, q, kv: cap * torch.tanh(score / cap))


def _learned_bias(shape: Shape, _: int) -> Pattern:
    kv_len = shape.kv_len
    table = torch.randn(shape.heads, shape.q_len + kv_len)
    return Pattern(score_mod=lambda score, b, h, q, kv: score + table[h, q - kv + kv_len], trainable=(table,))


def _paged(_: Shape, page_size: int) -> Pattern:
    return Pattern(per_batch=True, page_size=page_size)


def _fp8(_: Shape, __: int) -> Pattern:
    return Pattern(cache_dtype=torch.float8_e4m3fn)


_KINDS: dict[str, tuple[Callable[[Shape, int], Pattern], str]] = {
    "causal": (_causal, ""),
    "window": (_window, "KEYS"),
    "prefix": (_prefix, "KEYS"),
    "docs": (_docs, "MEAN_LENGTH"),
    "padded": (_padded, ""),
    "long_tail": (_long_tail, ""),
    "natten": (_natten, "SIDE"),
    "alibi": (_alibi, ""),
    "softcap": (_softcap, "CAP"),
    "learned_bias": (_learned_bias, ""),
    "paged": (_paged, "PAGE_SIZE"),
    "fp8": (_fp8, ""),
}
