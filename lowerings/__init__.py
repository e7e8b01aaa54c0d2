"""From attention nodes of a graph to a problem description and its launches."""

import warnings

import torch

# Checked before any module imports a private part of torch, which another version may lack.
_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
if _VERSION < (2, 11):
    raise ImportError(f"flexind needs torch 2.11 or newer, and this is torch {torch.__version__}")
if _VERSION > (2, 16):
    warnings.warn(
        f"flexind supports torch 2.11 to 2.16, and this is torch {torch.__version__}. "
        "If it fails, upgrade flexind or install 'torch<2.17'",
        stacklevel=1,
    )
