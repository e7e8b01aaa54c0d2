"""Runs examples as their users do. Those of packages run in test_aot.py, the distributed one in test_distributed.py."""

import runpy
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")

    return run


@pytest.mark.any_torch
def test_the_loss_falls_and_follows_the_reference(run_example, capsys):
    example = run_example("train_documents.py", "--steps", "30")
    _, *lines = capsys.readouterr().out.splitlines()
    steps, ours, reference = zip(*(map(float, line.split()) for line in lines), strict=True)
    assert ours == pytest.approx(reference, rel=1e-3 if example["DEVICE"] == "cpu" else 5e-2)
    assert steps[-1] == 30 and ours[-1] < ours[0] / 2


def test_logits_from_the_paged_cache_match_dense_attention(run_example):
    counters.clear()
    example = run_example("generate_paged.py", "--steps", "14")
    tolerance = 2e-2 if example["DEVICE"] == "cuda" else 1e-4
    torch.testing.assert_close(example["paged"], example["dense"], rtol=0, atol=tolerance)
    assert not counters["inductor"]["cudagraph_skips"]
