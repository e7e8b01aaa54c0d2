"""Generates from a paged KV cache, one CUDA graph replay a token, and compares the logits with dense attention's.

    python examples/generate_paged.py

The model has random weights. Without a GPU the same step runs on the CPU, with no graph.
"""

import argparse
import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flexind

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
VOCABULARY, HEADS, KV_HEADS, HEAD_DIM, LAYERS = 256, 6, 2, 64, 2
PROMPTS, LONGEST, PAGE_SIZE = (5, 300, 47, 700), 1024, 16
WIDTH = HEADS * HEAD_DIM

type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM) for _ in range(LAYERS))
        self.out = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.predict = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.embed(tokens) + self.place(positions)
        for layer in range(LAYERS):
            heads = self.qkv[layer](x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
            q, k, v = heads.split((HEADS, KV_HEADS, KV_HEADS), 1)
            # The factor makes attention sharp, so that a wrong key would show in the logits.
            x = x + self.out[layer](attend(layer, 4 * q, k, v).transpose(1, 2).flatten(2))
        return self.predict(x)


def dense_attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Generator(nn.Module):
    """A model with its cache. All that a step reads stays at one address, as a CUDA graph needs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        pages = len(PROMPTS) * LONGEST // PAGE_SIZE
        self.model, self.paged = model, PagedAttention(pages, PAGE_SIZE, len(PROMPTS), DEVICE)
        self.paged.empty_pages = torch.randperm(pages).tolist()
        sizes = (1, KV_HEADS, pages * PAGE_SIZE, HEAD_DIM)
        self.pools = [[torch.zeros(sizes, dtype=DTYPE, device=DEVICE) for _ in "kv"] for _ in range(LAYERS)]
        self.sequences = torch.arange(len(PROMPTS), device=DEVICE)
        for tensor in (self.paged.page_table, self.paged.physical_to_logical, *(p for kv in self.pools for p in kv)):
            torch._dynamo.mark_static_address(tensor)

    def reserve(self, lengths: Tensor) -> None:
        for sequence, length in zip(self.sequences, lengths, strict=True):
            self.paged.reserve(sequence, length)

    def prefill(self, sequence: int, tokens: Tensor) -> None:
        positions = torch.arange(len(tokens), device=DEVICE)[None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.paged.assign(self.sequences[sequence, None], positions, k, v, *self.pools[layer])
            return dense_attention(layer, q, k, v)

        self.model(tokens[None], positions, attend)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits that follow one more token of each sequence."""

        def seen(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            return kv_idx <= positions[b]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.paged.assign(self.sequences, positions[:, None], k, v, *self.pools[layer])
            return flex_attention(q, *self.pools[layer], block_mask=mask, enable_gqa=True)

        logical = flexind.create_block_mask(seen, len(PROMPTS), None, 1, LONGEST, DEVICE, (128, PAGE_SIZE))
        mask = self.paged.convert_logical_block_mask(logical)
        return self.model(tokens[:, None], positions[:, None], attend)[:, 0]


@torch.no_grad()
def compare(steps: int) -> tuple[Tensor, Tensor]:
    """The logits of each (sequence, step): from the paged cache, and from dense attention in float32."""
    torch.manual_seed(0)
    model = Model().to(DEVICE, DTYPE)
    generator, positions = Generator(model), torch.tensor(PROMPTS, device=DEVICE) - 1
    text = torch.randint(VOCABULARY, (len(PROMPTS), LONGEST), device=DEVICE)
    generator.reserve(positions)
    for sequence, length in enumerate(PROMPTS):
        generator.prefill(sequence, text[sequence, : length - 1])

    options = {"flexind.strict": True, "triton.cudagraphs": DEVICE == "cuda"}
    step = torch.compile(generator, backend="flexind", fullgraph=True, options=options)
    logits = []
    for number in range(steps):
        generator.reserve(positions + 1)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            logits.append(step(text[generator.sequences, positions], positions).clone())
        positions = positions + 1
        text[generator.sequences, positions] = logits[-1].argmax(-1)

    dense = copy.deepcopy(model).float()(text, torch.arange(LONGEST, device=DEVICE), dense_attention)
    expected = torch.stack([dense[sequence, length - 1 :][:steps] for sequence, length in enumerate(PROMPTS)])
    return torch.stack(logits, 1).float(), expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    if not 0 < steps <= LONGEST - max(PROMPTS):
        parser.error(f"--steps must be from 1 to {LONGEST - max(PROMPTS)}")
    paged, dense = compare(steps)
    for length, ours, expected in zip(PROMPTS, paged, dense, strict=True):
        difference = (ours - expected).abs().max()
        print(f"prompt of {length:3}: tokens {ours.argmax(-1)[:8].tolist()}..., logits differ by {difference:.1e}")
