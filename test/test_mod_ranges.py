"""Range analysis with symbolic sizes: it changes no value, and it proves the usual indices."""

import operator
import random

import pytest
import sympy
import torch
from mod_programs import evaluate
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from flexind.lowerings.mods.arrays import Scope
from flexind.templates.mods.build import Term, argument, constant, maximum, minimum, size, where
from flexind.templates.mods.program import in_order
from flexind.templates.mods.ranges import Domain, simplify_nodes

B, H, Q, KV = (argument(name).to(torch.int64) for name in ("b", "h", "q", "kv"))


class SymbolicSizes:
    def __init__(self, *, may_guard):
        self.env, self.may_guard = ShapeEnv(), may_guard
        self.symbols = [self.env.create_symbol(9, ConstantSource(name), DimDynamic.DYNAMIC) for name in "mn"]

    def hint(self, size):
        return int(sympy.sympify(size).xreplace(dict.fromkeys(self.symbols, 9)))

    def known(self, claim):
        return self.env._maybe_evaluate_static(sympy.sympify(claim)) is sympy.true

    def guard(self, claim):
        return self.may_guard


def random_term(rng, depth, m, n):
    if depth == 0:
        number = constant(rng.choice([-3, 0, 1, 2, 5, 2**30]), torch.int64)
        return rng.choice([Q, Q, KV, KV, H, size(m), size(n), size(m - 1), size(n - m), number])
    x, y = random_term(rng, depth - 1, m, n), random_term(rng, rng.randrange(depth), m, n)
    binary = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum]
    factor = rng.choice([-2, 2, 3, 4])
    return rng.choice([*(f(x, y) for f in binary), x // factor, x % factor, x * factor, abs(x), where(x < y, x, Q)])


@pytest.mark.parametrize("draws", [80, pytest.param(3000, marks=pytest.mark.slow)])
def test_simplifying_changes_no_value(draws):
    for seed in range(draws):
        rng, sizes = random.Random(seed), SymbolicSizes(may_guard=seed % 2 == 0)
        m, n = sizes.symbols
        x, y = random_term(rng, rng.randint(1, 3), m, n), random_term(rng, rng.randint(0, 1), m, n)
        nodes = [x.node, (x < y).node, (y <= x).node, (x < size(m)).node, (x < 0).node]
        simplified = simplify_nodes(nodes, Domain(sizes, 1, 3, m, n))
        for q_len, kv_len in ((2, 2), (7, 3), (4, 13), (2**24, 2**24) if sizes.may_guard else (2**31 - 1, 2**31 - 1)):
            ends = (torch.tensor([0, 1, length // 2, length - 2, length - 1]) for length in (3, q_len, kv_len))
            arguments = dict(zip(("h", "q", "kv"), torch.meshgrid(*ends, indexing="ij"), strict=True))
            values = evaluate(nodes + simplified, arguments, sizes={m: q_len, n: kv_len})
            assert all((before == after).all() for before, after in zip(values[:5], values[5:], strict=True)), seed


PROVEN = {
    "by query": lambda m, n: (Q, m),
    "relative": lambda m, n: (Q - KV + size(n - 1), m + n - 1),
    "clamped": lambda m, n: (minimum(maximum(Q - KV, 0), size(n) - 1), n),
    "remainder": lambda m, n: ((Q - KV) % size(n), n),
    "group": lambda m, n: (H // 4, 2),
    "batch entry of two": lambda m, n: (B * size(m) + Q, 2 * m),
}


@pytest.mark.parametrize("name", PROVEN)
def test_usual_indices_are_proven_and_narrow(name):
    sizes = SymbolicSizes(may_guard=True)
    scope = Scope(sizes)
    index = scope.checked(*PROVEN[name](*sizes.symbols))
    nodes = [index.to(torch.int32).node, scope.bad_indices[index.node].node]
    index, fault = simplify_nodes(nodes, Domain(sizes, 2, 8, *sizes.symbols))
    assert Term(fault).constant is False
    assert all(node.dtype != torch.int64 for node in in_order([index]))
