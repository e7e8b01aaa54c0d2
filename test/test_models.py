"""Pretrained Hugging Face models, with only the backend changed. They need transformers, and download their weights."""

import logging
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import flexind

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
BERT, VIT = "google-bert/bert-base-uncased", "google/vit-base-patch16-224"


@pytest.fixture
def load(native, request):
    def load(name, attention="sdpa", kind=transformers.AutoModel):
        layers = request.config.getoption("--layers")
        depth = {"num_hidden_layers": layers} if layers else {}
        model = kind.from_pretrained(
            name, attn_implementation=attention, dtype=torch.float32, use_kernels=False, **depth
        )
        return model.to(native.device).eval()

    return load


def batch(name, device):
    """Padded on the left for the decoders, and on the right for BERT."""
    if name == VIT:
        return {"pixel_values": torch.randn(2, 3, 224, 224, device=device)}
    mask = (torch.arange(140) < torch.tensor([[140], [37]])).long().to(device)
    tokens = torch.randint(1000, 2000, mask.shape, device=device)
    return {"input_ids": tokens, "attention_mask": mask if name == BERT else mask.flip(1)}


def step(model, inputs):
    """The hidden states of the real tokens, and the gradients of a loss on them."""
    hidden = model(**inputs).last_hidden_state
    hidden = hidden[inputs["attention_mask"].bool()] if "attention_mask" in inputs else hidden
    weights = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)
    grads = torch.autograd.grad(hidden, list(model.parameters()), weights, materialize_grads=True)
    return hidden, torch.cat([grad.flatten() for grad in grads])


def assert_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 2e-4 * theirs.norm()


@pytest.mark.parametrize(
    "name, attention", [(SMOL, "sdpa"), (SMOL, "flex_attention"), (GPT2, "sdpa"), (BERT, "sdpa"), (VIT, "sdpa")]
)
def test_outputs_and_gradients_match_eager(native, load, name, attention):
    model, inputs = load(name, attention), batch(name, native.device)
    results, wrappers = run_and_get_code(step, native.compile(model, fullgraph=False), inputs)
    assert_near(results, step(load(name), inputs))
    for direction in ("forward", "backward") if native.device == "cpu" else ("forward",):
        launches = re.findall(rf"^ +(flexind_\w*{direction}\w*)\(", "".join(wrappers), re.MULTILINE)
        assert len(launches) == model.config.num_hidden_layers and len(set(launches)) == 1


@pytest.mark.parametrize("name", [GPT2, BERT])
def test_training_with_dropout(native, load, name):
    model, inputs = load(name).train(), batch(name, native.device)
    compiled = native.compile(model, fullgraph=False, strict=False, inductor={"fallback_random": True})
    results = []
    for contender in (compiled, model):
        torch.manual_seed(0)
        results.append(step(contender, inputs))
    assert_near(*results)


def test_generation_with_a_static_cache(native, load, caplog):
    model, inputs = load(SMOL, kind=transformers.AutoModelForCausalLM), batch(SMOL, native.device)
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **settings)
    model.forward = native.compile(model.forward, fullgraph=False, inductor={"fx_graph_cache": False})
    with caplog.at_level(logging.INFO, "flexind"):
        actual = model.generate(**inputs, **settings, cache_implementation="static", disable_compile=True)
    assert_near(actual.logits, expected.logits)
    decoding = re.findall(r"decode template|decode_rows=\d", caplog.text)
    assert len(decoding) == model.config.num_hidden_layers


def test_a_packaged_model_takes_other_lengths(native, load, tmp_path):
    model, inputs = load(BERT), batch(BERT, native.device)
    sizes = {name: {1: torch.export.Dim("length", min=2, max=512)} for name in inputs}
    with flexind.config.patch(strict=True):
        path = flexind.aot_compile(model, (), inputs, dynamic_shapes=sizes, package_path=tmp_path / "bert.pt2")
    package = torch._inductor.aoti_load_package(path)
    for length in (140, 50):
        shorter = {name: tensor[:, :length].contiguous() for name, tensor in inputs.items()}
        assert_near([package(**shorter).last_hidden_state], [model(**shorter).last_hidden_state])
