"""Recipes of tiny kernels, lowered into Inductor graphs."""

import re

import pytest
import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.lowering import empty_strided, register_lowering
from torch._inductor.utils import run_and_get_code

from flexind import fallbacks
from flexind.fallbacks import symbols
from flexind.templates.launch import Kernel, Launch, Pointer, Recipe, Scalar
from flexind.templates.tensor import Tensor, ceil_div

CPP = """
#ifndef FLEXIND_TEST_AXPY
#define FLEXIND_TEST_AXPY
#include <cstdint>
extern "C" const char* flexind_axpy(void* x, void* y, void* out, void* spare, int64_t length, double factor) {
  if (length == 0) return "zero should have been skipped";
  if (length == 13) return "thirteen is refused";
  for (int64_t i = 0; i < length; i++) ((float*)out)[i] = ((float*)x)[i] * factor + ((float*)y)[i];
  for (int64_t i = 0; i < length; i++) ((float*)spare)[i] = -1;
  return nullptr;
}
#endif
"""

TRITON = """
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["length", "factor"])
def flexind_axpy(x, y, out, spare, length: tl.int64, factor: tl.float64):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + i, tl.load(x + i, i < length) * factor + tl.load(y + i, i < length), i < length)
    tl.store(spare + i, -1, i < length)
"""


def recipe(language, length):
    """out = 2 x + plan, where plan = 3 y + y is shared."""
    kernel = Kernel("flexind_axpy", language, CPP if language == "cpp" else TRITON)
    x, y, plan, out = (Tensor.contiguous(name, torch.float32, [length]) for name in ("x", "y", "plan", "out"))
    grid = () if language == "cpp" else (ceil_div(length, 8),)

    def launch(a, b, result, spare, factor, shared):
        written = Pointer(result, writes=True), Pointer(spare, writes=True)
        scalars = Scalar(length, torch.int64), Scalar(factor, torch.float64)
        return Launch(kernel, (Pointer(a), Pointer(b), *written, *scalars), grid, shared)

    spares = [Tensor.contiguous(f"spare_{i}", torch.float32, [length]) for i in range(2)]
    launches = launch(y, y, plan, spares[0], 3.0, True), launch(x, plan, out, spares[1], 2.0, False)
    return Recipe("test", None, launches, (*spares, plan))


@torch.library.custom_op("flexind_test::planned", mutates_args=())
def planned(x: torch.Tensor, y: torch.Tensor, language: str) -> torch.Tensor:
    return 2 * x + 4 * y


planned.register_fake(lambda x, y, language: torch.empty_like(x))


@register_lowering(torch.ops.flexind_test.planned.default, type_promotion_kind=None)
def lower_planned(x, y, language):
    (length,) = x.get_size()
    out = empty_strided([length], [1], dtype=torch.float32, device=x.get_device())
    tensors = {"x": ir.ExternKernel.require_contiguous(x), "y": ir.ExternKernel.require_contiguous(y), "out": out}
    fallbacks.emit(recipe(language, sympy.sympify(length)), tensors, x.get_device(), unless_zero=length)
    return out


@pytest.fixture(autouse=True)
def no_graph_cache():
    """Inductor's key does not cover the lowering above."""
    torch._dynamo.reset()
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture(params=["cpp", "triton"])
def language(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param


def calls(code):
    return len(re.findall(r"flexind_axpy_\d+\(", code))


def test_layers_share_one_plan_and_one_kernel(language):
    def layers(x, y):
        return planned(planned(planned(x, y, language), y, language)[1:], y[1:], language)

    compiled = torch.compile(layers, dynamic=True)
    x, y = torch.randn(2, 20)
    out, (code,) = run_and_get_code(compiled, x.clone(), y.clone())
    torch.testing.assert_close(out, layers(x, y))
    assert (calls(code), code.count("flexind_runtime.load(")) == (5, 1)
    x, y = torch.randn(37), torch.randn(37)
    torch.testing.assert_close(compiled(x, y), layers(x, y))


def test_a_plan_is_made_again_after_its_input_changes_in_place():
    def layers(x, y, index):
        first = planned(x, y, "cpp")
        y[index] = first[:2]
        return planned(first, y, "cpp")

    x, y, index = torch.randn(20), torch.randn(20), torch.tensor([3, 5])
    torch.testing.assert_close(torch.compile(layers)(x, y.clone(), index), layers(x, y.clone(), index))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_data_dependent_length_and_status():
    def positive(x):
        kept = x[x > 0]
        return planned(kept, kept, "cpp")

    compiled = torch.compile(positive, fullgraph=True)
    for count in (0, 1, 9):
        x = torch.arange(20.0) - 19 + count
        torch.testing.assert_close(compiled(x), positive(x))
    with pytest.raises(RuntimeError, match="thirteen is refused"):
        compiled(torch.arange(20.0) - 6)


def test_bound_recipe(language):
    x, y, out = torch.randn(3, 20)
    fallbacks.BoundRecipe(recipe(language, 20), {"x": x, "y": y, "out": out})()
    torch.testing.assert_close(out, 2 * x + 4 * y)


def test_cpp_wrapper():
    def layers(x, y):
        return planned(planned(x, y, "cpp")[1:], y[1:], "cpp")

    compiled = torch.compile(layers, dynamic=True, options={"cpp_wrapper": True})
    for length in (20, 37):
        x, y = torch.randn(length), torch.randn(length)
        torch.testing.assert_close(compiled(x, y), layers(x, y))
    with pytest.raises(RuntimeError, match="thirteen is refused"):
        compiled(torch.randn(13), torch.randn(13))


def test_a_size_that_no_input_determines_is_named(monkeypatch):
    stray, real = sympy.Symbol("s999", integer=True, positive=True), recipe
    monkeypatch.setitem(globals(), "recipe", lambda language, length: real(language, length + stray))
    with pytest.raises(Exception, match="flexind_axpy needs the size s999, which no input of the graph determines"):
        torch.compile(lambda x: planned(x, x, "cpp"))(torch.randn(5))


def test_sizes_are_solved_for_in_any_order():
    a, b, c, x, y, z, w = sympy.symbols("a b c x y z w", integer=True)
    solved = symbols.solve({x: a + b, y: 3 * a - 1, z: c * c, w: b * (a + 1)})
    assert list(solved) == [a, b]
    assert (solved[a].subs({y: 14}), solved[b].subs({a: 5, x: 12, w: 42})) == (5, 7)
