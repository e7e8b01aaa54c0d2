"""Compiles the portable and decoding templates for GPUs that are not here, and holds them to their shared memory.

python test/cross_compile.py                    # every target and head dim, in bf16
python test/cross_compile.py gfx942:512:float32 # target[:head dim[:dtype[:dtype of keys and values]]]
"""

import sys

import torch
from raw_calls import RawCall
from torch.nn.attention.flex_attention import create_block_mask

from flexind.fallbacks import cross_compile
from flexind.templates import decode, portable
from flexind.templates.decode.choice import configs
from flexind.templates.device import Device, Vendor
from flexind.templates.mods.build import argument, load
from flexind.templates.mods.program import Mod, Scatter
from flexind.templates.tensor import Tensor

DEVICES = {
    device.arch: device
    for device in (
        Device(Vendor.NVIDIA, "sm_80", 108, 163 << 10),
        Device(Vendor.NVIDIA, "sm_86", 84, 99 << 10),
        Device(Vendor.NVIDIA, "sm_89", 128, 99 << 10),
        Device(Vendor.NVIDIA, "sm_90", 132, 227 << 10),
        Device(Vendor.NVIDIA, "sm_100", 148, 227 << 10),
        Device(Vendor.NVIDIA, "sm_120", 170, 99 << 10),
        Device(Vendor.AMD, "gfx90a", 104, 64 << 10, 64),
        Device(Vendor.AMD, "gfx942", 304, 64 << 10, 64),
        Device(Vendor.AMD, "gfx950", 256, 160 << 10, 64),
        Device(Vendor.AMD, "gfx1100", 48, 64 << 10, 32),
    )
}


def launches(device, head_dim, dtype, kv_dtype):
    def call(q_len, kv_len):
        query = torch.empty(2, 4, q_len, head_dim, dtype=dtype, device="meta")
        key = torch.empty(2, 2, kv_len, head_dim, dtype=kv_dtype, device="meta")
        mask = create_block_mask(lambda b, h, q, kv: q + 500 * b >= kv, 2, None, q_len, kv_len, "cpu")
        return RawCall(device, query, key, key, mask)

    training = call(1000, 1000)
    recipes = [portable.forward(training.forward()), portable.backward(training.backward())]
    # A short cache is cut line by line, and a long one is pooled, by each kernel that can take it.
    short, long = (call(1, kv_len).forward() for kv_len in (1000, 1_000_000))
    recipes += [decode.forward(short), *(decode.forward(long, config) for config in configs(long.problem) if config)]
    return [launch for recipe in recipes for launch in recipe.launches]


def rare_launches(device):
    """The branches that plain calls skip. Triton's compiler refuses some code that its interpreter runs."""
    h, q, kv, grad = *map(argument, ("h", "q", "kv")), argument("grad", torch.float32)
    table, sums = (Tensor.contiguous(name, torch.float32, (2, 600)) for name in ("table", "sums"))
    score_mod = Mod((argument("score", torch.float32) + load(table, (h, kv))).node, fault=(q > kv + 900).node)
    score_grad = Mod(grad.node, scatters=(Scatter(sums, (h.node, kv.node), grad.node),))
    query, key = (torch.empty(1, *sizes, 18, dtype=torch.float16, device="meta") for sizes in ((2, 3), (1, 600)))
    mask = create_block_mask(lambda b, h, q, kv: kv < 300 + h, None, 2, 3, 600, "cpu", (2, 24))
    raw = RawCall(device, query, key, key, mask, score_mod=score_mod, deterministic=True, batch_invariant=True)
    return decode.forward(raw.forward()).launches + portable.backward(raw.backward(score_grad)).launches


def check(arch, head_dim="128", dtype="bfloat16", kv_dtype=None):
    device = DEVICES[arch]
    needs = [
        (launch.kernel.name.removeprefix("flexind_"), cross_compile(launch, device).metadata.shared)
        for launch in launches(device, int(head_dim), getattr(torch, dtype), getattr(torch, kv_dtype or dtype))
    ]
    fits = all(size <= device.shared_bytes for _, size in needs)
    sizes = ", ".join(f"{name} {size / 1024:.0f}" for name, size in needs if size > 4096)
    verdict = f"{'fits' if fits else 'EXCEEDS'} {device.shared_bytes >> 10} KB"
    print(f"{arch} {head_dim} {kv_dtype or dtype}: {verdict} ({sizes})", flush=True)
    return fits


if __name__ == "__main__":
    cases = sys.argv[1:] or [f"{arch}:{head_dim}" for arch in DEVICES for head_dim in (64, 128, 256, 512)]
    sys.exit(sum(not check(*case.split(":")) for case in cases))
