"""The shapes that the benchmark runs, written the way users write their own."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from flexind.bench.patterns import Shape, Term, parse_term

SYNTAX = "[NAME=]BATCH,HEADS[:KV_HEADS],[QUERIES:]LENGTH,DIM[:V_DIM][,MASK or MOD or DTYPE]..."
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
MOST_DECODING_QUERIES = 64

_GPU = """
dense_d128=2,16,8192,128
causal_d128=2,16,8192,128,causal
causal_d64=2,32,8192,64,causal
causal_d256=2,8,8192,256,causal
causal_1k=16,16,1024,128,causal
causal_gqa=1,32:8,8192,128,causal
mla_192_128=1,16,8192,192:128,causal
vit_d72=32,16,729,72
window_1024=2,16,8192,128,window:1024
window_128_gqa=2,64:8,8192,64,window:128
docs_long=1,16,32768,128,causal,docs:2000
docs_short=1,16,32768,128,causal,docs:150
prefix_lm=2,16,8192,128,prefix:1000
natten_2d=2,16,16384,64,natten:13
alibi=2,16,8192,128,causal,alibi
softcap=2,16,8192,128,causal,softcap:30
learned_bias=4,16,2048,64,learned_bias
padded_batch=8,32:8,2048,128,causal,padded
decode_b1=1,32:8,1:32768,128
decode_b32=32,32:8,1:4096,128
decode_gqa7=8,28:4,1:8192,128
decode_ragged=32,32:8,1:8192,128,padded
decode_paged=32,32:8,1:8192,128,padded,paged:128
decode_q4=8,32:8,4:8192,128,causal
"""

_CPU = """
dense=1,8,2048,64
causal=1,8:2,2048,128,causal
window_128=1,8,4096,64,window:128
docs_short=1,8,4096,64,causal,docs:150
softcap=1,8,2048,64,causal,softcap:30
bert_short=32,12,96,32
decode=4,32:8,1:4096,128
"""


@dataclass(frozen=True)
class Workload:
    name: str
    text: str
    shape: Shape
    terms: tuple[Term, ...]
    dtype: torch.dtype

    @property
    def decodes(self) -> bool:
        return self.shape.q_len <= MOST_DECODING_QUERIES and self.shape.q_len < self.shape.kv_len


def parse_workload(text: str, device: torch.device) -> Workload:
    name, _, description = text.replace(" ", "").rpartition("=")
    fields = description.lower().split(",")
    try:
        (batch,), heads, lengths, dims = ([int(size) for size in field.split(":")] for field in fields[:4])
        shape = Shape(batch, *_pair(heads), *_pair(lengths), *_pair(dims))
    except ValueError:
        raise ValueError(f"cannot read the shape {text!r}: write {SYNTAX}") from None
    if min(vars(shape).values()) < 1 or shape.heads % shape.kv_heads:
        raise ValueError(f"in {text!r}, sizes must be positive and the heads a multiple of the KV heads")
    dtypes = [torch.float32 if device.type == "cpu" else torch.bfloat16]
    dtypes += [DTYPES[field] for field in fields[4:] if field in DTYPES]
    terms = tuple(parse_term(field) for field in fields[4:] if field not in DTYPES)
    return Workload(name or description, description, shape, terms, dtypes[-1])


def standard_workloads(device: torch.device) -> list[Workload]:
    if device.type != "cpu":
        return [parse_workload(line, device) for line in _GPU.split()]
    lines = (f"{line.replace('=', f'_{dtype}=')},{dtype}" for line in _CPU.split() for dtype in ("fp32", "bf16"))
    return [parse_workload(line, device) for line in lines]


def _pair(sizes: list[int]) -> tuple[int, int]:
    first, second = sizes * 2 if len(sizes) == 1 else sizes
    return first, second
