"""What mods capture, and what is said of those that we cannot compile, through the backend."""

import pytest
import torch
from conftest import CPU, TRITON
from oracle import check_attention
from torch.nn.attention.flex_attention import flex_attention


def test_numbers_and_sizes_stay_dynamic(target):
    def score_mod_of(length, period, cap, rows):
        def score_mod(score, b, h, q, kv):
            bias = (q - kv) % period / length**0.5 + (kv - length) // period * 0.1 + (rows[q] * rows[kv]).sum()
            return cap * torch.tanh(score / cap) + torch.where(q * 2 > length, bias, rows.shape[0] / 7 * bias)

        return score_mod

    def attend(q, k, v, period, rows):
        return flex_attention(q, k, v, score_mod_of(q.shape[2], period, 2.5, rows))

    compiled = target.compile(attend, dynamic=True)
    for run, (length, period) in enumerate([(40, 7), (23, 5)]):
        q, k, v = target.qkv(length, requires_grad=True)
        rows = target.randn(length, 3, dtype=torch.float32, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if run else "default"):
            out = compiled(q, k, v, period, rows)
        check_attention(out, q, k, v, score_mod=score_mod_of(length, period, 2.5, rows), captures=[rows])


def test_a_table_of_more_than_two_to_the_31_entries(target):
    # Only the pages that are written take memory.
    table = torch.empty(2**16 + 16, 2**15, dtype=torch.bool, device=target.device)
    table[-16:] = torch.rand(16, 2**15) < 0.5

    def score_mod_of(table):
        flat = table.flatten()
        return lambda score, b, h, q, kv: score + table[q - 16, kv] - 2 * flat[(q - 16) * 2**15 + kv + 99]

    q, k, v = target.qkv(16)
    out = target.compile(lambda *qkv: flex_attention(*qkv, score_mod_of(table)))(q, k, v)
    check_attention(out, q, k, v, score_mod=score_mod_of(table[-16:].clone()))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_capture_that_turns_out_empty_is_an_error():
    def attend(q, weights):
        positive = weights[weights > 0]
        return flex_attention(q, q, q, lambda score, b, h, i, j: score * positive[h])

    compiled, q = TRITON.compile(attend), TRITON.randn(1, 2, 16, 16)
    weights = torch.tensor([-1.0, 2, 3], device=q.device)
    check_attention(compiled(q, weights), q, q, q, score_mod=lambda score, b, h, i, j: score * (h + 2))
    with pytest.raises(RuntimeError, match="empty tensor"):
        compiled(q, -weights.abs())


def test_an_integer_divisor_of_zero_is_an_error():
    def mod_of(period):
        return lambda score, b, h, q, kv: score + (q - kv) % period

    compiled, inputs = CPU.compile(flex_attention), CPU.qkv(16)
    check_attention(compiled(*inputs, mod_of(torch.tensor(3))), *inputs, score_mod=mod_of(3))
    with pytest.raises(RuntimeError, match=r"score_mod .* divides an integer by zero"):
        compiled(*inputs, mod_of(torch.tensor(0)))


def test_a_guarded_divisor_of_zero_trains():
    def score_mod(score, b, h, q, kv):
        return torch.where(periods[b] > 0, score * (q // periods[b] + 1), score)

    def safe(score, b, h, q, kv):
        return torch.where(periods[b] > 0, score * (q // 4 + 1), score)

    periods, inputs = torch.tensor([0, 4]), CPU.qkv(16, batch=2, requires_grad=True)
    check_attention(CPU.compile(flex_attention)(*inputs, score_mod), *inputs, score_mod=safe)


def test_a_trainable_capture_that_is_only_compared_gets_zeros(native):
    def score_mod(score, b, h, q, kv):
        return torch.where(table[h, q] > 0, score, -score)

    table, inputs = native.randn(2, 16, requires_grad=True), native.qkv(16, requires_grad=True)
    out = native.compile(flex_attention)(*inputs, score_mod)
    assert not torch.autograd.grad(out.sum(), table, retain_graph=True, materialize_grads=True)[0].any()
    check_attention(out, *inputs, score_mod=score_mod)


@torch.library.custom_op("flexind_test::exp", mutates_args=())
def not_exp(x: torch.Tensor) -> torch.Tensor:
    return -x


not_exp.register_fake(torch.empty_like)
not_exp.register_vmap(lambda info, dims, x: (-x, dims[0]))


def test_an_unknown_operation_is_named_with_its_line():
    def score_mod(score, b, h, q, kv):
        doubled = 2 * score
        return not_exp(doubled)

    place = rf"test_mod_captures.py:{score_mod.__code__.co_firstlineno + 2} \(`return not_exp\(doubled\)`\)"
    with pytest.raises(Exception, match=rf"flexind_test.exp.* in the score_mod at .*{place}"):
        CPU.compile(flex_attention)(*CPU.qkv(16), score_mod)
