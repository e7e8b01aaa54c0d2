"""A torch.compile backend that takes over attention."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flexind.backend import inductor_config as inductor_config
    from flexind.lowerings.report import StrictError as StrictError
    from flexind.settings import config as config

# Loaded on first use: generated kernels import this package, and need none of Inductor's compiler.
_MODULES = {
    "StrictError": "flexind.lowerings.report",
    "config": "flexind.settings",
    "inductor_config": "flexind.backend",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'flexind' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
