"""Rows that compile a whole model with empty caches, and time a step of training or of decoding."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from flexind.bench import timing
from flexind.bench.accuracy import Verdict
from flexind.bench.cold import ColdProcess, loading_seconds
from flexind.bench.contenders import STOCK, Contender, NotApplicable, Task, compilers_only, front_door
from flexind.bench.inputs import dense_mask, make_call
from flexind.bench.llama import Cache, Llama
from flexind.bench.measure import Row, Trial, first_call
from flexind.bench.oracle import Call
from flexind.bench.workloads import Workload, parse_workload

_STOCK = Contender(STOCK, STOCK)
# Attention over thousands of random keys would be a mean, too small to show in the logits.
# Much sharper weights would amplify rounding from layer to layer.
_CACHED_KEY_SCALE = 2


def model_workloads(device: torch.device) -> list[Workload]:
    on_cpu = "train=1,4:2,1024,32,causal,docs:150", "decode=4,4:2,1:1024,32,padded"
    on_gpu = "train=1,32:8,16384,64,causal,docs:2000", "decode=16,32:8,1:4096,64,padded"
    return [parse_workload(text, device) for text in (on_cpu if device.type == "cpu" else on_gpu)]


def model_rows(workload: Workload, device: torch.device, layers: int) -> list[Row]:
    if workload.shape.qk_dim % 2 or not (workload.decodes or workload.shape.q_len == workload.shape.kv_len):
        raise ValueError(f"in {workload.text!r}, a model needs an even head dim, and one length unless it decodes")
    return [ModelRow(Step(workload, device, layers, through_sdpa)) for through_sdpa in (False, True)]


@dataclass(frozen=True)
class Step:
    """A forward and backward of the loss, or the logits of new tokens from a static cache."""

    workload: Workload
    device: torch.device
    layers: int
    through_sdpa: bool

    @property
    def suits_stock(self) -> bool:
        return self.through_sdpa or self.workload.decodes or self.device.type != "cpu"

    @property
    def tolerance(self) -> float:
        """Relative. Rounding adds up over the layers: in bf16, two of PyTorch's own kernels differ by a third of it."""
        return (torch.finfo(self.workload.dtype).eps * self.layers) ** 0.5 / 4

    def compile(self, contender: Contender) -> timing.Run:
        """The step, which gives the results that are compared."""
        workload, call = self.workload, make_call(self.workload, self.device, training=False)
        if any(term.kind == "paged" for term in workload.terms):
            raise NotApplicable
        function, arguments = front_door(Task(workload, call, self.through_sdpa))
        attend, positions = functools.partial(function, **arguments), _positions(call)
        with self.device:
            model = Llama(workload.shape, self.layers).to(workload.dtype)
            tokens, targets = torch.randint(model.vocabulary, (2, *positions.shape))
        if workload.decodes:
            caches, decode = [_cache(call) for _ in model.layers], torch.no_grad()(contender.compile(model.forward))
            return lambda: {"logits": decode(tokens, positions, attend, caches)}

        @contender.compile
        def loss_of(tokens: Tensor, targets: Tensor) -> Tensor:
            return functional.cross_entropy(model(tokens, positions, attend).flatten(0, 1).float(), targets.flatten())

        def train() -> dict[str, Tensor]:
            names, parameters = zip(*model.named_parameters(), strict=True)
            loss = loss_of(tokens, targets)
            grads = dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
            return {"loss": loss.detach(), "the first layer's gradient": grads["layers.0.qkv.weight"]}

        return train


def _positions(call: Call) -> Tensor:
    """How many keys a query sees before its own: its place in its document, or in its cache."""
    (batch, _, q_len, _), kv_len = call.query.shape, call.key.size(2)
    if call.block_mask is None:
        return torch.arange(kv_len - q_len, kv_len, device=call.query.device).expand(batch, -1)
    return (dense_mask(call.block_mask)[:, 0].sum(-1, dtype=torch.int32) - 1).expand(batch, -1)


def _cache(call: Call) -> Cache:
    keys, values = (torch.randn_like(tensor).transpose(1, 2) for tensor in (call.key, call.value))
    return keys * _CACHED_KEY_SCALE, values


@dataclass(frozen=True)
class _Compiled:
    process: ColdProcess
    first: Future[tuple[dict[str, Tensor], float]]
    """The results of the first step, and its seconds."""


class ModelRow:
    """Each contender has a process of its own. Stock's, whose results are the reference, compiles beside the first."""

    phases: tuple[str, ...] = ("compile", "step")

    def __init__(self, step: Step) -> None:
        self.step, self.workload, self.device = step, step.workload, step.device
        self.name = f"{step.workload.name}_{'sdpa' if step.through_sdpa else 'flex'}"

    @functools.cached_property
    def _stock(self) -> _Compiled:
        return _start(self.step if self.step.suits_stock else replace(self.step, through_sdpa=True), _STOCK)

    def trials(self, contender: Contender) -> Iterator[Trial]:
        compilers_only(contender)
        if contender == _STOCK and not self.step.suits_stock:
            raise NotApplicable
        stock = self._stock
        compiled = stock if contender == _STOCK else _start(self.step, contender)
        (results, seconds), (expected, _) = compiled.first.result(), stock.first.result()
        yield Trial(lambda: 1000 * seconds, [], seconds)
        checks = verdicts(results, expected, self.step.tolerance)
        yield Trial(lambda: compiled.process.submit(_step_ms, self.device).result(), checks, seconds)

    def times(self, runs: Sequence[timing.Run]) -> list[float]:
        # A decoding step is bound by the host, whose speed wanders far more than a GPU's.
        return timing.best_of_interleaved(runs, lambda run: run(), rounds=25 if self.workload.decodes else 3)


def _start(step: Step, contender: Contender) -> _Compiled:
    process = ColdProcess(step.device)
    return _Compiled(process, process.submit(_first_step, step, contender))


def verdicts(results: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> list[Verdict]:
    def verdict(name: str) -> Verdict:
        actual, stock = results[name].double(), expected[name].double()
        error, size = (tensor.square().mean().sqrt().item() for tensor in (actual - stock, stock))
        return Verdict(f"{name}, against stock's", "root mean square", error, size * tolerance)

    return list(map(verdict, results))


_compiled_here: list[timing.Run] = []
"""The step of this process, between the jobs that it is given."""


def _first_step(step: Step, contender: Contender) -> tuple[dict[str, Tensor], float]:
    loading_s = loading_seconds(contender)
    _compiled_here.append(step.compile(contender))
    timing.synchronize(step.device)
    results, seconds = first_call(_compiled_here[0], step.device)
    timing.release_memory(step.device)
    return {name: tensor.cpu() for name, tensor in results.items()}, loading_s + seconds


def _step_ms(device: torch.device) -> float:
    ms = timing.finished_ms(_compiled_here[0], device)
    timing.release_memory(device)
    return ms
