"""Every operation of a mod, translated and printed as Triton, against eager torch."""

import math

import pytest
import torch
import torch.nn.functional as F
from mod_programs import SHAPE, eager, run, translate

from flexind.templates.problem import Unsupported

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:There is a performance drop")

UNARY = """abs neg reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos
    atan asinh acosh atanh erf erfc erfinv lgamma digamma sign sgn floor ceil trunc round frac relu sigmoid logit sinc
    isnan isinf isfinite isposinf signbit nan_to_num deg2rad logical_not"""
BINARY = """add sub rsub mul div floor_divide remainder fmod pow minimum maximum fmin fmax atan2 hypot copysign
    logaddexp xlogy heaviside eq ne lt le gt ge logical_and logical_or logical_xor"""
ACTIVATIONS = "gelu silu softplus softsign elu selu mish leaky_relu hardtanh hardsigmoid hardswish logsigmoid relu6"
FLOAT_OPERATIONS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{name: lambda x, y, name=name: getattr(F, name)(x) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"power {n}": lambda x, y, n=n: x**n for n in (0, 1, 2, 3, -2, 0.5, -0.5, 1.5)},
    "constant base": lambda x, y: 2**x + 0.3**y,
    "alpha": lambda x, y: torch.sub(torch.add(x, y, alpha=3), x, alpha=0.5),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "lerp": lambda x, y: torch.lerp(x.clamp(-9, 9), y.clamp(-9, 9), 0.3),
    "clamp": lambda x, y: x.clamp(-1, 0.7) + x.clamp(min=y) + x.clamp(max=2),
    "masked_fill": lambda x, y: x.masked_fill(x < y, -math.inf),
    "where": lambda x, y: torch.where(x > 0.1, y, 0.1),
    "round decimals": lambda x, y: torch.round(x, decimals=1),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "div constant": lambda x, y: x / 30,
    "to int": lambda x, y: x.nan_to_num().clamp(-99, 99).long(),
    "ldexp": lambda x, y: torch.ldexp(x, y.nan_to_num().clamp(-9, 9).int()),
}
INTEGER_OPERATIONS = {
    **{name: getattr(torch, name) for name in BINARY.split()[:11] if name != "pow"},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "left_shift", "right_shift")},
    **{f"// {n}": lambda x, y, n=n: x // n for n in (1, 3, 8, -3, -8)},
    **{f"% {n}": lambda x, y, n=n: x % n for n in (1, 3, 8, -3, -8)},
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in ("abs", "neg", "sign", "bitwise_not", "exp2")},
    "maximum of a negation": lambda x, y: torch.maximum(torch.maximum(x.int(), -y.int()), (x ^ y).int()),
    "operators": lambda x, y: (x << 2) ^ (y >> 1) | (x & 5),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "pow": lambda x, y: x ** (y.abs() % 5) + 2 ** (y % 7) + x**2,
    "compare with float": lambda x, y: x > 1.5,
    "bool arithmetic": lambda x, y: (x > 0) * (y > 0) + (x > y) + 0 * x + ((x > 1) == (y > 1)) + ((x > 1) < (y > 1)),
    "narrow types wrap": lambda x, y: (x.to(torch.uint8) * 7).long() + (y.to(torch.int8) * 50).long(),
    "overflow": lambda x, y: (x * 1103515245 + 12345) % 1009,
}


def everything_of(operations, x, y, dtype):
    """Each operation's name, result, and result in eager."""
    for name, operation in operations.items():

        def mod(score, b, h, q, kv, x, y, operation=operation):
            return operation(x[b, h, q, kv], y[b, h, q, kv])

        score = torch.zeros(SHAPE, dtype=dtype)
        yield name, run("score", translate("score", mod, (x, y), dtype=dtype), [score], (x, y))[0], operation(x, y)


def floats(dtype):
    special = torch.tensor([0, 1, -1, 2, -2, 0.5, -0.5, 1.5, 2.5, 3, 1e-6, 20, -20, math.inf, -math.inf, math.nan])
    x, y = (torch.randn(SHAPE, dtype=dtype) * torch.tensor([0.05, 0.6, 4]).view(3, 1, 1) for _ in range(2))
    x[0, 0], y[0, 0] = special[:, None], special[None, :]
    return x, y


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_float_operations(dtype):
    tolerance = {torch.float32: 1e-5, torch.float64: 1e-12}[dtype]
    wrong = {}
    for name, result, expected in everything_of(FLOAT_OPERATIONS, *floats(dtype), dtype):
        near_zero = tolerance if name in ("lgamma", "digamma", "gelu", "sinc", "lerp", "logit") else tolerance / 100
        close = torch.isclose(result, expected.to(dtype), tolerance, near_zero, equal_nan=True)
        close |= (name == "gelu") & (result == math.inf)  # Some of eager's kernels make NaN of it.
        if not close.all():
            wrong[name] = (~close).nonzero()[:3].tolist(), result[~close][:3], expected[~close][:3]
    assert not wrong, "\n".join(map(str, wrong.items()))


@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.int32, marks=pytest.mark.slow)])
def test_integer_operations(dtype):
    x, y = (torch.randint(-70, 70, SHAPE, dtype=dtype) for _ in range(2))
    for name, result, expected in everything_of(INTEGER_OPERATIONS, x, y.where(y != 0, 1), torch.float64):
        torch.testing.assert_close(
            result, expected.double(), rtol=1e-6 * expected.is_floating_point(), atol=0, msg=name
        )


def check_score_mod(mod, captures, dtype=torch.float32):
    """The value, and the gradients of the score and of every float capture on the live lanes."""
    captures = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in captures]
    score, grad, live = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE), torch.rand(SHAPE) < 0.7
    exact = [tensor.detach().float().requires_grad_() if tensor.requires_grad else tensor for tensor in captures]
    expected = eager(mod, exact, score)
    result, fault = run("score", translate("score", mod, captures, dtype=dtype), [score], captures)
    torch.testing.assert_close(result, expected.detach(), rtol=1e-5, atol=1e-5)
    assert not fault.any()

    expected.backward(grad * live)
    program, zeros = translate("grad", mod, captures, dtype=dtype), [torch.zeros(tensor.shape) for tensor in captures]
    result, _, *sums = run("grad", program, [score, grad, live], captures, zeros)
    torch.testing.assert_close(result * live, score.grad, rtol=1e-5, atol=1e-5)
    for tensor, total in zip(exact, sums, strict=True):
        torch.testing.assert_close(total, tensor.grad if tensor.requires_grad else total * 0, rtol=1e-4, atol=1e-4)


def bare(*sizes):
    return lambda: torch.randn(sizes)


CAPTURING = {
    "per head": (lambda s, b, h, q, kv, t: s + t[h] * (kv - q), bare(3)),
    "relative": (lambda s, b, h, q, kv, t: s + t[h, q - kv + 15], bare(3, 31)),
    "negative index": (lambda s, b, h, q, kv, t: s * t[q - kv] + t[-1], bare(16)),
    "indexed twice": (lambda s, b, h, q, kv, t: s * t[q] + t[kv].sin() + t[q], bare(16)),
    "0-d": (lambda s, b, h, q, kv, t: torch.tanh(s / t) * t, lambda: torch.tensor(1.5)),
    "one element": (lambda s, b, h, q, kv, t: (s * t).squeeze(), bare(1)),
    "chained": (lambda s, b, h, q, kv, t: s + t[b][h][q][kv] * t[0, h][kv, q], bare(2, 3, 16, 16)),
    "transposed": (lambda s, b, h, q, kv, t: s + t[q, kv], lambda: torch.randn(40, 16)[3:35:2].T),
    "expanded": (lambda s, b, h, q, kv, t: s * t[h, kv], lambda: torch.randn(16).expand(3, 16)),
    "viewed inside": (lambda s, b, h, q, kv, t: s + t.view(64, 48).T.flip(0)[h * 16 + q, kv], bare(32, 96)),
    "computed inside": (lambda s, b, h, q, kv, t: s + (t.exp() * 2 + t)[h, q * 99 + kv], bare(3, 2000)),
    "sliced inside": (lambda s, b, h, q, kv, t: s + t[1:, 2::3][h, q] + t[:, 5][b], bare(4, 3000)),
    "dot product": (lambda s, b, h, q, kv, t: s + (t[q] * t[kv + 1]).sum() / 8, bare(17, 64)),
    "matmul": (lambda s, b, h, q, kv, t: s + t[q] @ t[:3] @ t[kv] + torch.dot(t[h], t[b]), bare(16, 3)),
    "reductions": (lambda s, b, h, q, kv, t: (s * t[q]).amax() + t[kv].mean() + (t[q] - 9).norm(), bare(16, 4)),
    "softmax": (lambda s, b, h, q, kv, t: torch.logsumexp(t[h] * s, 0) + t[q].softmax(0)[h], bare(16, 3)),
    "stack": (lambda s, b, h, q, kv, t: (torch.stack([s, q - kv, s * s]) * t[h]).sum(), bare(3, 3)),
    "unbind": (lambda s, b, h, q, kv, t: s * math.prod(t[q].unbind()), bare(16, 2)),
    "embedding": (lambda s, b, h, q, kv, t: s + F.embedding((q - kv).abs(), t)[h], bare(16, 3)),
    "detached": (lambda s, b, h, q, kv, t: s * t[q].detach() + t[kv], bare(16)),
    "literal": (lambda s, b, h, q, kv, t: s * torch.tensor([0.5, 2, 3])[h] + t[torch.arange(2) + q].sum(), bare(17)),
    "integer": (lambda s, b, h, q, kv, t: s * t[t[q]], lambda: torch.randint(-16, 16, (16,))),
    "search": (
        lambda s, b, h, q, kv, t: s * torch.bucketize(q, t) + torch.searchsorted(t, kv, right=True),
        lambda: torch.tensor([1, 4, 4, 9, 13]),
    ),
    "bool": (lambda s, b, h, q, kv, t: torch.where(t[q, kv], s, 2 * s), lambda: torch.rand(16, 16) < 0.5),
    "bytes": (lambda s, b, h, q, kv, t: s + t[q] * 3, lambda: torch.randint(256, (16,), dtype=torch.uint8)),
}


@pytest.mark.parametrize("name", CAPTURING)
def test_captures_and_their_gradients(name):
    mod, capture = CAPTURING[name]
    check_score_mod(mod, [capture()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_stay_in_fp32_whatever_was_traced(dtype):
    def mod(score, b, h, q, kv, slope):
        return 30 * torch.tanh(score / 30) + (slope[h] * (kv - q + 0.001)).to(score.dtype)

    check_score_mod(mod, [torch.randn(3).to(dtype)], dtype)


def test_a_mask_rounds_halves_as_eager_does():
    def mask(b, h, q, kv, times):
        return (times[q] + 0.1 >= times[kv]) & (times[kv] != 0.3)

    times = [torch.linspace(0, 1.5, 16).half()]
    assert torch.equal(run("mask", translate("mask", mask, times), captures=times)[0], eager(mask, times))


def test_a_long_chain_of_operations():
    def mask(b, h, q, kv):
        for step in range(300):
            q = q ^ (kv + step)
        return q < 3

    assert torch.equal(run("mask", translate("mask", mask))[0], eager(mask))


def test_indices_are_int64_as_in_eager():
    def mask(b, h, q, kv):
        return (q * 1103515245 + kv * 2**33) % 7 < 3

    assert torch.equal(run("mask", translate("mask", mask))[0], eager(mask))


def test_an_index_out_of_range_is_a_fault_and_reads_inside_the_tensor():
    around = torch.full((30,), math.nan)
    table = around[10:20].fill_(1)
    program = translate("score", lambda score, b, h, q, kv, table: table[q - kv], [table])
    result, fault = run("score", program, [torch.zeros(SHAPE)], [table])
    assert (result == 1).all()
    assert torch.equal(fault, eager(lambda b, h, q, kv: (q - kv < -10) | (q - kv >= 10)))


def test_a_lane_that_the_rest_of_a_mask_drops_has_no_fault():
    short = [torch.ones(10, dtype=torch.bool)]
    _, fault = run("mask", translate("mask", lambda b, h, q, kv, valid: (kv < 12) & valid[kv], short), captures=short)
    assert torch.equal(fault, eager(lambda b, h, q, kv: (kv == 10) | (kv == 11)))


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod, INTEGER_OPERATIONS["div trunc"]])
def test_a_zero_divisor_is_a_fault_where_it_reaches_the_result(divide):
    def score_mod(score, b, h, q, kv):
        return score + torch.where(q > 4, divide(q, kv - 3), 0)

    def mask_mod(b, h, q, kv):
        return (q < 2) | ((q > 4) & (divide(q, kv - 3) > 1))

    expected = eager(lambda b, h, q, kv: (q > 4) & (kv == 3))
    assert torch.equal(run("score", translate("score", score_mod), [torch.zeros(SHAPE)])[1], expected)
    assert torch.equal(run("mask", translate("mask", mask_mod))[1], expected)
    assert translate("mask", lambda b, h, q, kv: divide(q, kv + 1) > divide(kv, -3)).fault is None


def test_mods_that_do_nothing_are_none():
    assert translate("score", lambda score, b, h, q, kv: score * 1 + 0, dtype=torch.bfloat16) is None
    assert translate("mask", lambda b, h, q, kv: b.new_ones((), dtype=torch.bool)) is None
    assert translate("mask", lambda b, h, q, kv: q - kv < 16) is None


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (lambda score, b, h, q, kv, t: torch.special.bessel_j0(score), "special_bessel_j0.* in the score_mod"),
        (lambda score, b, h, q, kv, t: score + t[q].sum(), "sum.* more than 2048 elements"),
        (lambda score, b, h, q, kv, t: score + t[q], "one element"),
    ],
)
def test_what_cannot_be_translated_is_named(mod, message):
    with pytest.raises(Unsupported, match=message):
        translate("score", mod, [torch.zeros(16, 5000)])
