"""Picks the fastest of several recipes on a graph's first call, when the real mask is at hand."""

from __future__ import annotations

import math
import pickle
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch._inductor import codecache, config
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.runtime_utils import cache_dir
from torch._inductor.utils import clone_preserve_strides

from flexind.fallbacks import eager, runtime
from flexind.fallbacks.signature import tensor_names
from flexind.templates.launch import Recipe


class Tuner:
    """A global of a Python wrapper, which holds the launches of every recipe and runs those of the `choice`."""

    _one_at_a_time = threading.Lock()

    def __init__(self, pickled_recipes: bytes) -> None:
        self._recipes: Sequence[Recipe] = pickle.loads(pickled_recipes)
        self.choice: int | None = None
        self.functions: list[Callable[..., None]] = []

    def tune(self, tensors: Mapping[str, torch.Tensor], symbols: Mapping[str, float]) -> None:
        """It changes no tensor."""
        device = next(iter(tensors.values())).device
        with self._one_at_a_time:
            if self.choice is not None:
                return
            record = self._record(device, symbols)
            remembers = config.autotune_local_cache and not config.force_disable_caches
            if remembers and (remembered := self._read(record)) is not None:
                choice = remembered
            elif device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                choice = 0  # Nothing can be timed during a capture.
            else:
                choice = self._fastest(tensors, symbols, device)
                if remembers:
                    codecache.write_atomic(str(record), str(choice), make_dirs=True)
            self.functions = eager.compile_launches(self._recipes[choice], device)
            self.choice = choice

    def _record(self, device: torch.device, symbols: Mapping[str, float]) -> Path:
        card = "" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
        key = repr((self._recipes, sorted(symbols.items()), card, torch.__version__))
        return Path(cache_dir(), "flexind", codecache.code_hash(key))

    def _read(self, record: Path) -> int | None:
        """None for a record that is missing or damaged."""
        choices = {str(choice).encode(): choice for choice in range(len(self._recipes))}
        return choices.get(record.read_bytes()) if record.exists() else None

    def _fastest(self, tensors: Mapping[str, torch.Tensor], symbols: Mapping[str, float], device: torch.device) -> int:
        count = len(self._recipes)
        _progress(f"compiling {count} configs")
        for recipe in self._recipes:
            runtime.compile_ahead(recipe.launches, device)
        # Some results are sums, which must still be zero when the chosen recipe starts.
        written = set(tensor_names([each for one in self._recipes for each in one.launches], only_written=True))
        copies = {name: clone_preserve_strides(t) if name in written else t for name, t in tensors.items()}
        times = []
        for number, recipe in enumerate(self._recipes, start=1):
            try:
                bound = eager.BoundRecipe(recipe, copies, symbols)
                times.append(benchmarker.benchmark(bound, device=device))
                outcome = f"{times[-1]:.4f} ms"
            except Exception as error:
                if number == 1:
                    raise
                times.append(math.inf)
                outcome = f"skipped ({type(error).__name__}: {str(error).strip().splitlines()[-1:]})"
            _progress(f"{number}/{count} {outcome}: {recipe.template}, {recipe.config}")
        choice = times.index(min(times))
        _progress(f"chose {choice + 1}/{count}")
        return choice


def _progress(text: str) -> None:
    print(f"flexind autotune: {text}", file=sys.stderr, flush=True)
