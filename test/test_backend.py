"""The backend as torch.compile sees it: options, scoping, caches and fallbacks."""

import json
import logging

import pytest
import torch
from conftest import CPU, GPU, TARGETS
from oracle import check_attention
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flexind
from flexind.lowerings import graph_pass, report


def causal(b, h, q, kv):
    return q >= kv


def attend(q, k, v, block_mask=None):
    return flex_attention(q, k, v, block_mask=block_mask)


def runs_flexind(compiled, *args):
    return any("flexind_" in code for code in run_and_get_code(compiled, *args)[1])


def cache_key(**options):
    return flexind.inductor_config(**options)["post_grad_custom_post_pass"].uuid()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"flexind.stric": True}, "flexind.stric is not an option of flexind. The options are: strict, template"),
        ({"flexind.template": "fast"}, "cannot be 'fast'. Its values are: auto, cpu, portable, hopper, decode"),
        ({"flexind.strict": 2}, "flexind.strict cannot be 2. Its values are: 1, true"),
        ({"max_autotuning": True}, "Unexpected optimization option max_autotuning"),
    ],
)
def test_bad_options_list_the_valid_ones(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="flexind", options=options)(torch.ones(2))


def test_arguments_override_config_which_overrides_variables(monkeypatch):
    monkeypatch.setenv("FLEXIND_STRICT", " Yes")
    monkeypatch.setenv("FLEXIND_TEMPLATE", "PORTABLE")
    monkeypatch.setenv("FLEXIND_SDPA", "")
    assert (flexind.config.strict, flexind.config.template, flexind.config.sdpa) == (True, "portable", "auto")
    with flexind.config.patch(template="cpu"):
        flexind.config.strict = "off"
        assert cache_key() == cache_key(template="cpu", strict=False) != cache_key(template="auto")
    assert (flexind.config.strict, flexind.config.template) == (True, "portable")


def test_bad_settings_are_named_and_change_nothing(monkeypatch):
    with pytest.raises(ValueError, match=r"flexind\.templat is not an option"):
        flexind.config.templat = "cpu"
    with pytest.raises(ValueError, match="cannot be 'maybe'"), flexind.config.patch(template="cpu", strict="maybe"):
        pass
    assert flexind.config.template == "auto"
    monkeypatch.setenv("FLEXIND_TEMPLATE", "fast")
    with pytest.raises(ValueError, match="FLEXIND_TEMPLATE cannot be 'fast'"):
        flexind.inductor_config()


def test_only_flexind_compiles_train_on_the_cpu():
    inputs = CPU.qkv(requires_grad=True)

    def check_refusals():
        for function in (attend, torch.compile(attend, fullgraph=True)):
            with pytest.raises(Exception, match="does not support backward on CPU"):
                function(*inputs)

    check_refusals()
    check_attention(CPU.compile(attend)(*inputs), *inputs)
    check_attention(torch.compile(attend, options=flexind.inductor_config(strict=True))(*inputs), *inputs)
    check_refusals()
    torch.compiler.reset()
    with torch._inductor.config.patch(flexind.inductor_config(strict=True)):
        check_attention(torch.compile(attend, fullgraph=True)(*inputs), *inputs)


def test_stock_compiles_are_unaffected_before_and_after():
    function, inputs = torch.nn.functional.scaled_dot_product_attention, CPU.qkv()
    for backend in ("inductor", "flexind", "inductor"):
        assert runs_flexind(torch.compile(lambda *qkv: function(*qkv), backend=backend), *inputs) == (
            backend == "flexind"
        )


def test_a_second_process_hits_the_cache_without_importing_flexind(run_python):
    script = """
import json, sys, torch
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention

inputs = [torch.ones(1, 2, 128, 16, requires_grad=True) for _ in range(3)]
for options in json.loads(sys.argv[1]):
    counters.clear()
    out = torch.compile(flex_attention, backend="flexind", options=options)(*inputs)
    assert torch.autograd.grad(out.sum(), inputs)[2].allclose(inputs[2])
    print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""
    # A setting that no earlier run has used, so that the first process misses whatever the cache holds.
    fresh = {"realize_opcount_threshold": 1000 + torch.Generator().seed() % 10**9}
    first = run_python(script, json.dumps([fresh]))
    second = run_python(script, json.dumps([fresh, fresh | {"flexind.strict": True}]))
    assert (first + second).splitlines() == ["0 2", "1 0", "0 2"]


def test_a_changed_header_changes_the_cache_key(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_pass.templates, "__path__", [str(tmp_path)])
    monkeypatch.setattr(graph_pass, "_source_hash", graph_pass._source_hash.__wrapped__)
    (tmp_path / "cpu").mkdir()
    keys = set()
    for text in ("// one", "// two"):
        (tmp_path / "cpu" / "kernel.h").write_text(text)
        keys.add(cache_key())
    assert len(keys) == 2


def test_the_vector_unit_counts_in_the_key(monkeypatch):
    here = cache_key()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    assert cache_key() not in (here, None)


def test_the_users_own_pass_runs_first_and_counts_in_the_key():
    class Seen(CustomGraphPass):
        def __call__(self, graph):
            targets.extend(node.target for node in graph.nodes)

        def uuid(self):
            return "seen"

    targets, plain = [], cache_key()
    with torch._inductor.config.patch(post_grad_custom_post_pass=Seen()):
        assert cache_key() not in (plain, None)
    with torch._inductor.config.patch(post_grad_custom_post_pass=lambda graph: None):
        assert cache_key() is None
    own = {"post_grad_custom_post_pass": Seen(), "fx_graph_cache": False}
    assert runs_flexind(CPU.compile(attend, inductor=own), *CPU.qkv())
    assert torch.ops.higher_order.flex_attention in targets


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs", "lite"])
def test_modes(native, mode):
    compiled = torch.compile(attend, backend="flexind", mode=mode)
    with flexind.config.patch(strict=True):
        assert runs_flexind(compiled, *native.qkv())
        for _ in range(3):
            inputs = native.qkv()
            check_attention(compiled(*inputs), *inputs)


@pytest.mark.gpu
def test_cuda_graphs_replay_training_with_a_new_mask():
    target, counters = TARGETS[-1], torch._dynamo.utils.counters
    compiled = torch.compile(attend, backend="flexind", mode="reduce-overhead")
    documents = torch.zeros(512, dtype=torch.int32, device=GPU)
    counters.clear()
    for length in (100, 300, 50, 200):
        documents.copy_(torch.arange(512) // length)
        block_mask = create_block_mask(lambda b, h, q, kv: documents[q] == documents[kv], 1, 1, 512, 512, GPU)
        inputs = target.qkv(512, requires_grad=True)
        torch.compiler.cudagraph_mark_step_begin()
        with flexind.config.patch(strict=True):
            check_attention(compiled(*inputs, block_mask), *inputs, block_mask=block_mask)
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).current_node is not None


def test_new_lengths_and_batches_compile_nothing(target):
    compiled = target.compile(attend, dynamic=True)
    for step, (batch, length) in enumerate([(3, 131), (4, 140), (2, 260)]):
        block_mask = create_block_mask(causal, None, None, length, length, target.device)
        inputs = target.qkv(length, batch=batch, heads=1, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            check_attention(compiled(*inputs, block_mask), *inputs, block_mask=block_mask)


@pytest.mark.slow
def test_a_forced_backend_goes_to_stock_and_is_logged_once(native, caplog):
    def forced(q, k, v):
        return flex_attention(q, k, v, kernel_options={"BACKEND": "TRITON"})

    inputs = native.qkv()
    report._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "flexind"):
        for _ in range(2):
            torch.compiler.reset()
            compiled = native.compile(forced, strict=False, inductor={"fx_graph_cache": False})
            check_attention(compiled(*inputs), *inputs)
    assert caplog.text.count("because kernel_options asks for BACKEND='TRITON'") == 1


def test_training_on_the_cpu_without_a_kernel_names_the_reason():
    with pytest.raises(Exception, match=r"PyTorch's cannot train .* it needs an NVIDIA sm_90 GPU"):
        CPU.compile(attend, strict=False, template="hopper")(*CPU.qkv(requires_grad=True))


def test_strict_names_the_call_and_the_reason():
    with pytest.raises(Exception, match=r"flex_attention at .*test_backend.py:\d+: .* it needs an NVIDIA sm_90 GPU"):
        CPU.compile(attend, template="hopper")(*CPU.qkv())
