"""Which SDPA calls take our kernels on an H100 under sdpa="auto"."""

from dataclasses import replace

import pytest
import torch

from flexind.lowerings import choice
from flexind.lowerings.options import Options
from flexind.lowerings.report import Slower
from flexind.templates.device import Device, Vendor


def call(length=4096, dim=64, dtype=torch.bfloat16, queries=None, **fields):
    query, key = (torch.empty(2, 8, n, dim, dtype=dtype, device="meta") for n in (queries or length, length))
    return choice.Candidate(query, key, key, **fields)


@pytest.fixture(autouse=True)
def _h100(monkeypatch):
    monkeypatch.setattr(choice, "describe_device", lambda _: Device(Vendor.NVIDIA, "sm_90", 132, 232448, 32, 50 << 20))


@pytest.mark.parametrize(
    ("slower", "change", "reason"),
    [
        (call(256, trains=True), {"mask": torch.ones(256, 256, dtype=torch.bool)}, "too short"),
        (call(1024), {"trains": True}, "too short"),
        (call(dtype=torch.float32, trains=True), {"trains": False}, "faster in fp32"),
        (call(dim=512), {"query": call(dim=512, queries=4).query}, "at head dim 512"),
        (call(mask=torch.empty(8, 1, 4096)), {"mask": torch.empty(1, 1, 4096)}, "is a bias"),
    ],
)
def test_each_reason_to_leave_a_call_to_pytorch(slower, change, reason):
    with pytest.raises(Slower, match=reason):
        choice.check(slower, Options())
    choice.check(slower, Options(sdpa="flexind"))
    choice.check(replace(slower, **change), Options())
