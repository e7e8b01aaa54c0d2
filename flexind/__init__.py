"""A torch.compile backend that takes over attention."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flexind.aot import aot_compile as aot_compile
    from flexind.backend import inductor_config as inductor_config
    from flexind.block_mask import create_block_mask as create_block_mask
    from flexind.explanation import explain as explain
    from flexind.lowerings.report import StrictError as StrictError
    from flexind.mask_inputs import block_mask_inputs as block_mask_inputs
    from flexind.settings import config as config

# Loaded on first use: generated kernels import this package, and need none of Inductor's compiler.
_MODULES = {
    "StrictError": "flexind.lowerings.report",
    "aot_compile": "flexind.aot",
    "block_mask_inputs": "flexind.mask_inputs",
    "config": "flexind.settings",
    "create_block_mask": "flexind.block_mask",
    "explain": "flexind.explanation",
    "inductor_config": "flexind.backend",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'flexind' has no attribute {name!r}")
    importlib.import_module("flexind.lowerings")  # It checks the version of torch.
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
