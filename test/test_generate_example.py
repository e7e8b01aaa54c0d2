import runpy
from pathlib import Path

import torch
from torch._dynamo.utils import counters


def test_logits_from_the_paged_cache_match_dense_attention():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate_paged.py"))
    counters.clear()
    paged, dense = example["compare"](14)
    torch.testing.assert_close(paged, dense, rtol=0, atol=2e-2 if example["DEVICE"] == "cuda" else 1e-4)
    assert not counters["inductor"]["cudagraph_skips"]
