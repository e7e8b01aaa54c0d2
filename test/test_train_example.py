import runpy
from pathlib import Path

import pytest


def test_the_loss_falls_and_follows_the_reference():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_documents.py"))
    ours, reference = example["compare"](steps=30)
    assert ours == pytest.approx(reference, rel=1e-3 if example["DEVICE"] == "cpu" else 5e-2)
    assert ours[-1] < ours[0] / 2
