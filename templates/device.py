"""The facts of a device that decide a template and its tiles."""

from dataclasses import dataclass
from enum import Enum


class Vendor(Enum):
    CPU = "cpu"
    NVIDIA = "nvidia"
    AMD = "amd"
    INTEL = "intel"


@dataclass(frozen=True)
class Device:
    vendor: Vendor
    """Read this first: ROCm reports CUDA-style capabilities too."""
    arch: str
    """Such as "sm_90" or "gfx942"."""
    multiprocessors: int = 1
    shared_bytes: int = 0
    """The most shared memory that one block may use."""
    wave_size: int = 32
    l2_bytes: int = 0
