"""What Inductor knows of the symbolic sizes of the graph being lowered."""

from __future__ import annotations

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from flexind.templates.problem import Unsupported
from flexind.templates.tensor import Size

type Claim = sympy.Basic | bool

_DATA_DEPENDENT_GUESS = 8192


def typical(size: int | torch.SymInt) -> int:
    """A traced size's value in the example, without a guard."""
    hint = getattr(size.node, "hint", None) if isinstance(size, torch.SymInt) else size
    return hint if isinstance(hint, int) else _DATA_DEPENDENT_GUESS


class GraphSizes:
    """The `Sizes` of the graph being lowered."""

    def __init__(self) -> None:
        self._sizevars = V.graph.sizevars
        # A package checks no guards, and a backward that is compiled lazily comes too late to add any.
        self._may_guard = not (V.aot_compilation or self._sizevars.shape_env.frozen)
        # Inductor draws no conclusions from most guards, such as one on a remainder.
        self._guarded: set[Claim] = set()

    def simplify(self, size: Size) -> Size:
        simple = self._sizevars.simplify(sympy.sympify(size))
        return int(simple) if simple.is_Integer else simple

    def hint(self, size: Size) -> int:
        return int(self._sizevars.optimization_hint(sympy.sympify(size)))

    def known(self, claim: Claim) -> bool:
        return claim in self._guarded or self._sizevars.statically_known_true(claim)

    def guard(self, claim: Claim) -> bool:
        if self.known(claim):
            return True
        if self._may_guard and self._holds_for_example(claim) is True and self._sizevars.guard_or_false(claim):
            self._guarded.add(claim)
        return claim in self._guarded

    def require(self, claim: Claim, message: str, *shown: Size) -> None:
        """Raises, now or when the graph runs, unless the claim holds. `shown` fills the message's braces."""
        if self.guard(claim):
            return
        if self.known(sympy.Not(claim)) or self._holds_for_example(claim) is False:
            raise ValueError(message.format(*map(self.hint, shown)))
        check = ir.AssertScalar(claim, message.format(*shown))
        V.graph.register_buffer(check, set_name=True)
        V.graph.register_operation(check)

    def static(self, value: Size | float, what: str) -> sympy.Number:
        """The one value that a number has from now on."""
        expr = sympy.sympify(value).xreplace(self._sizevars.replacements)
        if expr.free_symbols:
            example = expr.xreplace(self._sizevars.shape_env.backed_var_to_val)
            if example.free_symbols or not self._fix(expr.free_symbols):
                raise Unsupported(f"{what} must be static, and it is {expr}")
            return example
        return expr

    def _fix(self, symbols: set[sympy.Symbol]) -> bool:
        examples = self._sizevars.shape_env.backed_var_to_val
        return all(self.guard(sympy.Eq(symbol, examples[symbol])) for symbol in sorted(symbols, key=str))

    def _holds_for_example(self, claim: Claim) -> bool | None:
        """None when the answer depends on data."""
        claim = sympy.sympify(claim).xreplace(self._sizevars.replacements)
        if free_unbacked_symbols(claim):
            return None
        return bool(sympy.sympify(claim).xreplace(self._sizevars.shape_env.backed_var_to_val))
