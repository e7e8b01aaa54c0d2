"""mode="max-autotune": recipes are timed on the first call, and the winner is kept."""

import re

import pytest
import torch
from conftest import TRITON
from oracle import check_attention
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flexind
from flexind.fallbacks import eager, tuner

pytest.importorskip("triton")


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Runs each recipe once, and reports each as faster than the one before, so that the default loses."""
    recipes = []

    measure = tuner.benchmarker.benchmark

    def benchmark(fn, **options):
        if not isinstance(fn, eager.BoundRecipe):
            return measure(fn, **options)
        fn()
        recipes.append(fn)
        return 1 / len(recipes)

    monkeypatch.setattr(tuner.benchmarker, "benchmark", benchmark)
    monkeypatch.setattr(tuner, "cache_dir", lambda: tmp_path)
    return recipes


def causal_mask(length):
    return create_block_mask(lambda b, h, q, kv: q >= kv, None, None, length, length, device=TRITON.device)


def attend(q, k, v, weights, mask):
    return flex_attention(q, k, v, lambda score, b, h, i, j: score * weights[h], mask)


def check(compiled, length):
    q, k, v = TRITON.qkv(length, requires_grad=True)
    weights, mask = TRITON.randn(2, requires_grad=True), causal_mask(length)
    out = compiled(q, k, v, weights, mask)
    check_attention(out, q, k, v, score_mod=lambda s, b, h, i, j: s * weights[h], block_mask=mask, captures=[weights])


@flexind.config.patch(strict=True, template="portable")
def test_the_fastest_recipe_runs_and_is_remembered(timed, capsys, tmp_path):
    compiled = torch.compile(attend, backend="flexind", mode="max-autotune-no-cudagraphs", dynamic=True)
    check(compiled, 20)
    choices = re.findall(r"flexind autotune: chose (\d+)/(\d+)", capsys.readouterr().err)
    assert len(choices) == 2 and all(chosen == count != "1" for chosen, count in choices)
    assert {int(bound.tensors["by_query_partial_counts"].sum()) for bound in timed} == {1}, "the real mask is timed"

    timed.clear()
    check(compiled, 30)
    for damaged in (False, True):
        if damaged:
            next(tmp_path.glob("flexind/*")).write_text("")
        torch.compiler.reset()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        check(torch.compile(attend, backend="flexind", mode="max-autotune-no-cudagraphs", dynamic=True), 20)
        assert bool(timed) == damaged


def test_repeatable_results_are_not_tuned(timed):
    compiled = TRITON.compile(attend, inductor={"max_autotune": True}, batch_invariant=True)
    compiled(*TRITON.qkv(20), TRITON.randn(2), causal_mask(20))
    assert not timed
