"""From attention nodes of a graph to a problem description and its launches."""

import torch

# Before any module here imports a part of Inductor that an older torch lacks.
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"flexind needs torch 2.11 or newer, and this is torch {torch.__version__}")
