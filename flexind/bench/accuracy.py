"""The accuracy rule: against float64, at most twice eager PyTorch's error, plus a few units of rounding."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flexind.bench.oracle import Call, Results, Sample, evaluate

ROUNDING_UNITS = 3
# Eager PyTorch in float64 is the oracle itself, so its error reads as zero. This stands in for that error.
SMALLEST_UNIT = 1e-13

# The largest error is blind to rows of small values, and the mean to a few wrong elements.
_NORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "largest": lambda values: values.abs().max(),
    "root mean square": lambda values: values.square().mean().sqrt(),
}


@dataclass(frozen=True)
class Verdict:
    """The error of one result, in the norm in which it comes closest to its limit."""

    name: str
    norm: str
    error: float
    limit: float

    @property
    def share_of_limit(self) -> float:
        if self.error == 0:
            return 0.0
        return self.error / self.limit if self.limit > 0 and math.isfinite(self.error) else math.inf

    @property
    def passed(self) -> bool:
        return self.share_of_limit <= 1

    def __str__(self) -> str:
        return f"{self.name}: {self.norm} error {self.error:.3g}, limit {self.limit:.3g}"


def judge(name: str, actual: Tensor, exact: Tensor, eager: Tensor, dtype: torch.dtype, size: float = 0) -> Verdict:
    """Applies the rule to one tensor that was computed from inputs of `dtype`.

    Rounding is relative to the values of `exact`, or to `size` where those are what is left after terms cancel.
    """
    if actual.shape != exact.shape:
        raise ValueError(f"{name} has shape {tuple(actual.shape)}, expected {tuple(exact.shape)}")
    unit = max(torch.finfo(dtype).eps, torch.finfo(actual.dtype).eps, SMALLEST_UNIT)
    actual, exact, eager = (tensor.detach().to(exact.device, torch.float64) for tensor in (actual, exact, eager))
    if not exact.numel():
        return Verdict(name, "largest", 0, 0)
    error = torch.where(actual == exact, 0, actual - exact)
    eager_error, values = (tensor.nan_to_num(0, 0, 0) for tensor in (eager - exact, exact))
    verdicts = []
    for norm_name, norm in _NORMS.items():
        magnitude = norm(values).item()
        rounding = ROUNDING_UNITS * unit * (size if magnitude < 1e-6 * size else magnitude)
        verdicts.append(Verdict(name, norm_name, norm(error).item(), 2 * norm(eager_error).item() + rounding))
    return max(verdicts, key=lambda verdict: verdict.share_of_limit)


class Reference:
    """Evaluates a call once, and judges any number of results against it."""

    def __init__(self, call: Call, sample: Sample | None = None) -> None:
        self.dtype = call.query.dtype
        self.sample = sample
        self.exact = evaluate(call, sample).named()
        self.eager = evaluate(call, sample, widen=False).named()

    def verdicts(self, results: Results) -> list[Verdict]:
        """One for each tensor that `results` holds."""
        return [self._judge(name, tensor) for name, tensor in results.named().items()]

    def check(self, results: Results) -> None:
        failures = [str(verdict) for verdict in self.verdicts(results) if not verdict.passed]
        if failures:
            raise AssertionError("; ".join(failures))

    def _judge(self, name: str, actual: Tensor) -> Verdict:
        if self.sample is not None and not name.startswith("grad_captures"):
            if name != "lse" and name != "max_score" and not actual.isfinite().all():
                return Verdict(name, "largest", math.nan, 0)
            by_key = name in ("grad_key", "grad_value")
            actual = self.sample.of_keys(actual) if by_key else self.sample.of_queries(actual)
        # A row with one key has no score gradient: its two terms, as large as the value's gradient, cancel.
        terms = self.exact["grad_value"] if name.startswith("grad") else None
        size = terms.abs().max().item() if terms is not None and terms.numel() else 0
        return judge(name, actual, self.exact[name], self.eager[name], self.dtype, size)
