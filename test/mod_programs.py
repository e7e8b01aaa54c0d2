"""Traces mods as torch does, translates them, and runs their programs apart from any attention kernel."""

import sympy
import torch
import triton
import triton.language as tl
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import create_fw_bw_graph
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import _vmap_for_bhqkv

from flexind.fallbacks import BoundRecipe
from flexind.lowerings import mods
from flexind.templates.entry import triton_launch
from flexind.templates.launch import Pointer, Recipe
from flexind.templates.mods.primitives import PRIMITIVES
from flexind.templates.mods.program import in_order
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.triton import bind
from flexind.templates.tensor import Tensor

SHAPE = (2, 3, 16, 16)


class StaticSizes:
    def hint(self, size):
        return int(size)

    def known(self, claim):
        return bool(sympy.sympify(claim))

    guard = known


def domain(shape=SHAPE, dtype=torch.float32):
    return Domain(StaticSizes(), *shape, dtype)


def named(tensors, prefix="capture"):
    return {f"{prefix}{i}": tensor for i, tensor in enumerate(tensors)}


def describe(name, tensor):
    return Tensor(name, tensor.dtype, tuple(tensor.shape), tensor.stride(), aligned=False)


def _trace(function, *arguments):
    return make_fx(function, select_decomp_table(), "fake", _allow_non_fake_inputs=True)(*arguments)


def translate(kind, function, captures=(), shape=SHAPE, dtype=torch.float32):
    """The mod takes its captures as further arguments. The gradient of capture `i` goes to a tensor "grad<i>"."""
    indices = [torch.zeros((), dtype=torch.int32) for _ in range(4)]
    score = torch.zeros((), dtype=dtype, requires_grad=kind == "grad")
    arguments = indices if kind == "mask" else [score, *indices]

    def indexing(*arguments):
        with TransformGetItemToIndex():
            return function(*arguments)

    traced = indexing
    if kind == "grad":
        _, traced = create_fw_bw_graph(indexing, tuple(arguments), tuple(captures))
        arguments = [*arguments, score.detach().clone()]
    with torch.no_grad():
        graph = _trace(traced, *arguments, *captures)
        if any(getattr(node.target, "_opname", "").endswith("_") for node in graph.graph.nodes):
            graph = _trace(torch.func.functionalize(graph), *arguments, *captures)
    described = [describe(*item) for item in named(captures).items()]
    place = domain(shape, torch.promote_types(dtype, torch.float32))
    if kind != "grad":
        return (mods.mask_mod if kind == "mask" else mods.score_mod)(graph, described, place)
    grads = [Tensor.contiguous(f"grad{i}", place.score_dtype, tensor.sizes) for i, tensor in enumerate(described)]
    return mods.score_grad(graph, described, grads, place)


class _PlainIndexing(torch.overrides.TorchFunctionMode):
    """Torch's own mode for mods cannot differentiate a partial index under vmap."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if not any(isinstance(index, slice) for index in indices):
                return torch.ops.aten.index(args[0], list(map(torch.as_tensor, indices)))
        return function(*args, **(kwargs or {}))


def eager(function, captures=(), score=None, shape=SHAPE):
    """The mod on every (b, h, q, kv), as eager flex_attention calls it."""
    scores = () if score is None else (score,)
    mapped = _vmap_for_bhqkv(function, prefix=(0,) * len(scores), suffix=(None,) * len(captures))
    with _PlainIndexing():
        return mapped(*scores, *map(torch.arange, shape), *captures).expand(shape)


def evaluate(nodes, arguments, captures=(), sizes=None):
    """The nodes' values, by the primitives' definitions. What they demand of their operands is asserted."""
    values, tensors = {}, named(captures)
    for node in in_order(nodes):
        operands = [values[arg] for arg in node.args]
        if node.op == "argument":
            value = arguments[node.value].to(node.dtype)
        elif node.op == "constant":
            value = torch.tensor(node.value, dtype=node.dtype)
        elif node.op == "size":
            value = torch.tensor(int(node.value.xreplace(sizes)), dtype=node.dtype)
        elif node.op == "load":
            assert all((index >= 0).all() for index in operands)
            value = tensors[node.value.name][tuple(operands)]
        elif node.op == "cast":
            value = operands[0].to(node.dtype)
        else:
            assert len({operand.dtype for operand in operands[node.op == "where" :]}) == 1
            if node.op in ("floordiv", "mod"):
                assert (operands[0] >= 0).all() and (operands[1] > 0).all()
            value = PRIMITIVES[node.op].meaning(*operands)
        assert value.dtype == node.dtype
        values[node] = value
    return [values[node] for node in nodes]


@triton.jit
def _each_head(mod, kind: tl.constexpr, inputs, outputs, heads: tl.constexpr, side: tl.constexpr):
    b, h = tl.program_id(0), tl.program_id(1)
    q, kv = tl.arange(0, side)[:, None], tl.arange(0, side)[None, :]
    place = ((b * heads + h) * side + q) * side + kv
    if kind == "mask":
        result, fault = mod.function(b, h, q, kv, mod.captures)
    elif kind == "score":
        result, fault = mod.function(tl.load(inputs[0] + place), b, h, q, kv, mod.captures)
    else:
        score, grad, live = tl.load(inputs[0] + place), tl.load(inputs[1] + place), tl.load(inputs[2] + place)
        result, fault = mod.function(score, b, h, q, kv, grad, live, mod.captures)
    tl.store(outputs[0] + place, result)
    tl.store(outputs[1] + place, fault)


def launch(kind, mod, inputs, outputs):
    pointers = {
        "inputs": tuple(Pointer(describe(*item)) for item in named(inputs, "input").items()),
        "outputs": tuple(Pointer(describe(*item), writes=True) for item in named(outputs, "output").items()),
    }
    arguments = {"mod": bind(mod, StaticSizes(), kind), "kind": kind, **pointers, "heads": SHAPE[1], "side": SHAPE[2]}
    return triton_launch("mod", _each_head, arguments, SHAPE[:2])


def run(kind, mod, inputs=(), captures=(), grads=()):
    """The result and the fault of the printed Triton function over `SHAPE`, then the gradients of the captures."""
    outputs = [torch.zeros(SHAPE, dtype=mod.result.dtype), torch.zeros(SHAPE, dtype=torch.bool)]
    tensors = named(inputs, "input") | named(outputs, "output") | named(captures) | named(grads, "grad")
    moved = {name: _with_strides(tensor.detach()) for name, tensor in tensors.items()}
    BoundRecipe(Recipe("test", None, (launch(kind, mod, inputs, outputs),)), moved)()
    return [moved[name].cpu() for name in named(outputs, "output") | named(grads, "grad")]


def _with_strides(tensor):
    whole = (
        tensor.new_empty(0)
        .set_(tensor.untyped_storage())
        .to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    )
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
