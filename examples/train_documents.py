"""Trains a small transformer on packed documents, with flexind and without, and prints both losses.

    python examples/train_documents.py

On a GPU the other run uses the stock backend. Stock cannot train flex_attention on a CPU, so there it is eager
PyTorch with a dense mask.
"""

import argparse
import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, HEADS, LAYERS = 32, 4, 2
TOKENS, HEAD_DIM = (512, 16) if DEVICE == "cpu" else (4096, 64)
WIDTH = HEADS * HEAD_DIM


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, mask: BlockMask, attend: Callable[..., Tensor]) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v, block_mask=mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.predict = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, mask: BlockMask, attend: Callable[..., Tensor]) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, mask, attend)
        return self.predict(x)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask) -> Tensor:
    return scaled_dot_product_attention(q, k, v, create_mask(block_mask.mask_mod, 1, 1, TOKENS, TOKENS, DEVICE))


def batches(steps: int) -> Iterator[tuple[Tensor, Tensor, BlockMask]]:
    """Tokens, and the favourite token of each one's document. It makes up half of the document and is to be named."""
    torch.manual_seed(1)
    for _ in range(steps):
        document = (torch.rand(TOKENS, device=DEVICE) < 1 / 100).cumsum(0)
        favourite, noise = torch.randint(VOCABULARY, (2, TOKENS), device=DEVICE)
        tokens = torch.where(torch.rand(TOKENS, device=DEVICE) < 0.5, favourite[document], noise)
        yield tokens[None], favourite[document], document_mask(document)


def document_mask(document: Tensor) -> BlockMask:
    def same_document(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx])

    return create_block_mask(same_document, None, None, TOKENS, TOKENS, DEVICE)


def train(model: nn.Module, attend: Callable[..., Tensor], steps: int) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / WIDTH)
    losses = []
    for tokens, targets, mask in batches(steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE != "cpu"):
            loss = cross_entropy(model(tokens, mask, attend)[0], targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare(steps: int) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    model = Transformer().to(DEVICE)
    twin = copy.deepcopy(model)
    ours = train(torch.compile(model, backend="flexind", options={"flexind.strict": True}), flex_attention, steps)
    if DEVICE == "cpu":
        return ours, train(twin, dense_attention, steps)
    return ours, train(torch.compile(twin), flex_attention, steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    print("step  flexind  reference")
    for step, (ours, reference) in enumerate(zip(*compare(parser.parse_args().steps), strict=True), 1):
        print(f"{step:4}  {ours:7.4f}  {reference:9.4f}")
