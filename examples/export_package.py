"""Packages causal attention for any batch up to 64 and any length up to 2048: python export_package.py model.pt2"""

import argparse

import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention

import flexind


def causal_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    length = query.shape[2]
    mask = flexind.create_block_mask(lambda b, h, q, kv: q >= kv, None, None, length, length, device=query.device)
    return flex_attention(query, key, value, block_mask=mask)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the .pt2 file to write")
    path = parser.parse_args().path
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    example = tuple(torch.randn(3, 2, 300, 64, device=device) for _ in range(3))
    shape = {0: Dim("batch", max=64), 2: Dim("length", min=2, max=2048)}
    print(flexind.aot_compile(causal_attention, example, dynamic_shapes=(shape,) * 3, package_path=path))
