"""flexind.explain, and the log."""

import logging

import pytest
import torch
from conftest import CPU
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flexind


def test_each_call_is_reported_with_its_source_and_its_mask():
    documents = torch.arange(512) // 256
    block_mask = create_block_mask(
        lambda b, h, q, kv: (documents[q] == documents[kv]) & (q >= kv), 1, 1, 512, 512, "cpu"
    )

    def model(q, k, v, *, dropout):
        return sdpa(flex_attention(q, k, v, block_mask=block_mask), k, v, dropout_p=dropout)

    with flexind.config.patch(strict=True):
        explanation = flexind.explain(model, *CPU.qkv(512), dropout=0.1)
    calls = {call.site.operator: call for call in explanation.calls}
    ours, theirs = calls.pop("flex_attention"), calls.pop("scaled_dot_product_attention")
    assert not calls
    assert ours.site.location == theirs.site.location == f"{__file__}:{model.__code__.co_firstlineno + 1}"
    assert (ours.template, ours.site.query) == ("cpu", (1, 2, 512, 16))
    assert ours.mask.startswith("128x128 block lists, shared, mask of (q, kv, tensor)")
    assert "because it has dropout" in str(explanation) and "1x2x512x16  float32  cpu" in str(explanation)

    picture = explanation.draw(explanation.calls.index(ours), width=4).splitlines()
    assert picture[:4] == ["|▓   |", "|█▓  |", "|  ▓ |", "|  █▓|"]
    with pytest.raises(ValueError, match="no mask to draw"):
        explanation.draw(explanation.calls.index(theirs))


def test_backwards_are_reported_on_every_explanation_and_logged(caplog):
    inputs = CPU.qkv(requires_grad=True)
    for _ in range(2):
        with caplog.at_level(logging.INFO, "flexind"):
            explanation = flexind.explain(flex_attention, *inputs)
        assert [call.site.operator for call in explanation.calls] == ["flex_attention", "flex_attention_backward"]
    assert caplog.text.count("cpu template; no mask") == 4


def test_no_attention():
    assert str(flexind.explain(torch.transpose, torch.ones(2, 2), 0, 1)) == "No attention call was compiled."
