"""Loads mock_libcuda.c in place of NVIDIA's driver. Only for a process of its own."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import triton


class MockDriver:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = self._folder.name
        library = Path(self.folder, "libcuda.so.1")
        include = Path(triton.__file__).parent / "backends/nvidia/include"
        source = Path(__file__).with_name("mock_libcuda.c")
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{include}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        self.library = ctypes.CDLL(library)
        self.arch = ctypes.c_int.in_dll(self.library, "mock_arch")

    def expect_parameters_of(self, ptx):
        """Launches then show each value at the width that the kernel reads."""
        head = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
        widths = [int(bits) // 8 * int(n or 1) for bits, n in re.findall(r"\.[bufs](\d+) [^,[]*(?:\[(\d+)\])?", head)]
        (ctypes.c_int * 512).in_dll(self.library, "mock_parameter_bytes")[: len(widths) + 1] = [*widths, 0]

    def take_log(self):
        log = (ctypes.c_char * (1 << 16)).in_dll(self.library, "mock_log")
        lines, log.value = log.value.decode().splitlines(), b""
        return lines
