"""The lanes on which a mod has no value, because an index left its tensor or an integer was divided by zero."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping

import torch

from flexind.lowerings.mods.arrays import Scope
from flexind.templates.mods.build import Term, constant, where
from flexind.templates.mods.program import Node, in_order
from flexind.templates.mods.ranges import Domain, simplify_nodes

_NEVER = constant(False, torch.bool)


def of_score(score: Term, scope: Scope, domain: Domain) -> Node:
    return (_any(scope.bad_indices.values()) | _reaching(score.node, _possible(scope.zero_divisors, domain))).node


def of_mask(keep: Term, scope: Scope, domain: Domain) -> Node:
    """A lane that a sound part of the mask drops is masked whatever the other parts read, so it has no fault."""
    indices, divisions = _possible(scope.bad_indices, domain), _possible(scope.zero_divisors, domain)
    sound = (part for part in _conjuncts(keep.node) if indices.keys().isdisjoint(in_order([part])))
    undropped = (Term(part) | _reaching(part, divisions) for part in sound)
    return (functools.reduce(operator.and_, undropped, _any(indices.values())) | _reaching(keep.node, divisions)).node


def _any(terms: Iterable[Term]) -> Term:
    return functools.reduce(operator.or_, terms, _NEVER)


def _possible(tests: Mapping[Node, Term], domain: Domain) -> dict[Node, Term]:
    simple = map(Term, simplify_nodes([test.node for test in tests.values()], domain))
    return {node: test for node, test in zip(tests, simple, strict=True) if test != _NEVER}


def _conjuncts(node: Node) -> list[Node]:
    return [part for arg in node.args for part in _conjuncts(arg)] if node.op == "and" else [node]


def _reaching(root: Node, undefined: Mapping[Node, Term]) -> Term:
    """Where an undefined value decides the root. GPUs let `where(n > 0, q // n, 0)` pass, so programs rely on it."""
    if not undefined:
        return _NEVER
    reached: dict[Node, Term] = {}
    for node in in_order([root]):
        operands = [reached[arg] for arg in node.args]
        found = _any(operands)
        if node.op == "where":
            found = operands[0] | where(Term(node.args[0]), *operands[1:])
        elif node.op in ("and", "or") and node.dtype == torch.bool:
            for arg, is_undefined in zip(map(Term, node.args), operands, strict=True):
                found &= is_undefined | (arg if node.op == "and" else ~arg)
        reached[node] = found | undefined.get(node, _NEVER)
    return reached[root]
