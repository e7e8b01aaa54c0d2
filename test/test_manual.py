"""Runs the code of the README and the manual, given the names that a page leaves to its reader.

That of distributed.md needs several processes, and runs in distributed_cases.py.
"""

import pytest
import torch
from conftest import GPU
from manual import snippets
from oracle import check_attention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flexind

DEVICE = GPU or "cpu"


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return scaled_dot_product_attention(q, k, v)


@pytest.fixture(autouse=True)
def _strict_and_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with flexind.config.patch(strict=True):
        yield


def run(source, **names):
    names |= {"torch": torch, "flexind": flexind, "flex_attention": flex_attention, "Dim": torch.export.Dim}
    exec(compile(source, "ex.py", "exec"), names)
    return names


def test_the_readme():
    (source,) = snippets("README.md", DEVICE)
    names = {}
    exec(source, names)
    inputs = (names[name].detach() for name in "qkv")
    check_attention(names["out"], *inputs, score_mod=lambda s, *_: 30 * (s / 30).tanh(), block_mask=names["window"])


def test_options(native, capsys):
    turning_on, setting, explaining = snippets("docs/options.md", native.device)
    inputs = native.qkv()
    for line in turning_on.splitlines():
        check_attention(run(line, model=Attention())["compiled"](*inputs), *inputs)
    flexind.config.strict = False
    run(setting, model=Attention())
    assert flexind.config.strict
    capsys.readouterr()
    run(explaining)
    assert [capsys.readouterr().out] == snippets("docs/options.md", native.device, "text")


def test_masks():
    (source,) = snippets("docs/masks.md", DEVICE)
    names = run(source, document=torch.arange(500, device=DEVICE) // 200, length=500)
    theirs = create_block_mask(names["same_document"], None, None, 500, 500, DEVICE)
    assert names["block_mask"].to_dense().equal(theirs.to_dense())


@pytest.mark.slow
def test_packages():
    packaging, loading, by_hand, _ = snippets("docs/aot.md", DEVICE)
    inputs = {name: torch.randn(3, 2, 100, 16, device=DEVICE) for name in "qkv"}
    run(packaging, model=Attention(), **inputs)
    check_attention(run(loading, **inputs)["out"], *inputs.values())
    shorter = {name: tensor[:, :, :50].clone() for name, tensor in inputs.items()}
    with torch.no_grad():
        run(by_hand, program=torch.export.export(Attention(), tuple(shorter.values())))
    check_attention(run(loading, **shorter)["out"], *shorter.values())


@pytest.mark.slow
def test_a_package_that_takes_a_mask():
    def model(x, mask):
        return flex_attention(*[x[None]] * 3, block_mask=mask)

    x, other_x = (torch.randn(2, length, 16, device=DEVICE) for length in (300, 420))
    ids, other_ids = (torch.arange(length, device=DEVICE) // 170 for length in (300, 420))
    names = run(snippets("docs/aot.md", DEVICE)[-1], model=model, x=x, other_x=other_x, ids=ids, other_ids=other_ids)
    check_attention(names["out"], *[other_x[None]] * 3, block_mask=names["mask"])
