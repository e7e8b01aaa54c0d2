"""What tests need of the float64 oracle and the accuracy rule, which live in flexind.bench."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from flexind.bench.accuracy import Reference, judge
from flexind.bench.oracle import Call, Results, dense_flex_attention

__all__ = ["Call", "Reference", "Results", "check_attention", "check_function", "dense_flex_attention"]


def check_attention(result, query, key, value, *, captures=(), **call):
    """Checks `result`, which is `out` or `(out, lse)`, and the gradient of every input that requires one.

    `call` holds the other fields of `Call`: score_mod, block_mask or mask_mod, and scale.
    """
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    inputs = {"grad_query": query, "grad_key": key, "grad_value": value}
    inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    actual = dict(zip(("out", "lse"), outputs, strict=False))
    if torch.is_grad_enabled() and (inputs or captures):
        incoming = _incoming_gradients(outputs)
        grads = torch.autograd.grad(outputs, [*inputs.values(), *captures], incoming)
        actual |= dict(zip(inputs, grads, strict=False), grad_captures=grads[len(inputs) :])
        call |= dict(zip(("grad_out", "grad_lse"), incoming, strict=False))
    Reference(Call(query, key, value, captures=tuple(captures), **call)).check(Results(**actual))


def check_function(function, reference, *args):
    """Checks any code around attention: the outputs of `function(*args)`, and the gradients of its arguments.

    `reference` does the same in eager mode, typically with `dense_flex_attention`. It also runs in float64.
    """
    dtype = next(leaf.dtype for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    widened = tree_map_only(torch.Tensor, _widened, args)
    actual, incoming = _outputs_and_gradients(function, args)
    exact, _ = _outputs_and_gradients(reference, widened, incoming)
    eager, _ = _outputs_and_gradients(reference, args, incoming)
    assert actual.keys() == exact.keys()
    verdicts = [judge(name, actual[name], exact[name], eager[name], dtype, size=1) for name in actual]
    assert all(verdict.passed for verdict in verdicts), "; ".join(map(str, verdicts))


def _outputs_and_gradients(function, args, incoming=None):
    outputs = [leaf for leaf in tree_leaves(function(*args)) if isinstance(leaf, torch.Tensor)]
    results = {f"output {place}": output for place, output in enumerate(outputs)}
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if torch.is_grad_enabled() and inputs:
        incoming = incoming or _incoming_gradients(outputs)
        cast = [grad.to(output.dtype) for grad, output in zip(incoming, outputs, strict=True)]
        grads = torch.autograd.grad(outputs, inputs, cast)
        results |= {f"gradient {place}": grad for place, grad in enumerate(grads)}
    return results, incoming


def _incoming_gradients(outputs):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]


def _widened(tensor):
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor
