"""Calls a Triton template directly, without the seconds that a trip through torch.compile takes."""

import math

import pytest
import torch
from oracle import Call, Reference, Results

from flexind.fallbacks import BoundRecipe
from flexind.lowerings.device import describe_device
from flexind.templates.mods.build import argument
from flexind.templates.mods.program import INDICES, Mod
from flexind.templates.mods.ranges import Domain, simplify
from flexind.templates.problem import Backward, BlockList, BlockLists, Forward, Problem, Sparsity
from flexind.templates.select import is_hopper
from flexind.templates.tensor import Tensor

on_hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and is_hopper(describe_device(torch.device("cuda")))), reason="needs an sm_90 GPU"
)


class StaticSizes:
    hint = staticmethod(int)
    known = guard = staticmethod(bool)


class RawCall:
    """Describes real tensors to a template. A mask_mod must use Python's operators alone."""

    def __init__(self, device, query, key, value, block_mask=None, scale=None, mask=None, **fields):
        self.call = Call(query, key, value, block_mask=block_mask, mask_mod=mask, scale=scale)
        self.tensors = {}
        self.rows = query.shape[:3]
        key, value = (tensor.expand(len(query), -1, -1, -1) for tensor in (key, value))
        if block_mask is not None:
            sides = (self._lists(block_mask, side) for side in ("kv", "q"))
            fields["sparsity"] = Sparsity(*block_mask.BLOCK_SIZE, *sides)
            mask = block_mask.mask_mod
        if mask is not None and "mask_mod" not in fields:
            domain = Domain(StaticSizes(), *self.rows, key.size(2))
            fields["mask_mod"] = simplify(Mod(mask(*map(argument, INDICES)).node), domain)
        inputs = map(self.describe, ("query", "key", "value"), (query, key, value))
        scale = query.size(3) ** -0.5 if scale is None else scale
        self.problem = Problem(device, StaticSizes(), *inputs, scale, **fields)

    def describe(self, name, tensor):
        self.tensors[name] = tensor
        return Tensor(name, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0)

    def _lists(self, mask, side):
        def listed(prefix):
            counts, indices = (getattr(mask, f"{prefix}_{field}") for field in ("num_blocks", "indices"))
            return (
                None
                if counts is None
                else BlockList(
                    self.describe(f"{prefix}_counts", counts.expand(*self.rows[:2], -1)),
                    self.describe(f"{prefix}_indices", indices.expand(*self.rows[:2], -1, -1)),
                )
            )

        return BlockLists(listed(side), listed(f"full_{side}"))

    def _output(self, name, sizes, dtype=None):
        query = self.call.query
        return self.describe(name, torch.full(sizes, math.nan, dtype=dtype or query.dtype, device=query.device))

    def forward(self):
        statistics = (self._output(name, self.rows, torch.float32) for name in ("lse", "max"))
        return Forward(self.problem, self._output("out", (*self.rows, self.problem.v_dim)), *statistics)

    def backward(self, score_grad=None):
        names = ("out", "lse", "grad_out", "grad_lse")
        self.tensors |= {f"grad_{name}": torch.randn_like(self.tensors[name]) for name in names[:2]}
        saved = [self.describe(name, self.tensors[name]) for name in names]
        inputs = (self.problem.query, self.problem.key, self.problem.value)
        grads = (self._output(f"grad_{tensor.name}", tensor.sizes) for tensor in inputs)
        return Backward(self.problem, *saved, score_grad, *grads)

    def run(self, recipe):
        BoundRecipe(recipe, self.tensors)()
        return recipe

    def check(self):
        """Holds whatever has been computed against the oracle."""
        got, ln2 = self.tensors, math.log(2)
        call, results = self.call, Results(got["out"], got["lse"] * ln2, got["max"] * ln2)
        if "grad_query" in got:
            call = Call(**vars(call) | {"grad_out": got["grad_out"], "grad_lse": got["grad_lse"].double() / ln2})
            grads = {f"grad_{name}": got[f"grad_{name}"] for name in ("query", "key", "value")}
            results = Results(**vars(results) | grads)
        Reference(call).check(results)
