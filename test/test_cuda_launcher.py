"""Our C launcher against Triton's own, on a driver that only takes notes."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from flexind import fallbacks
from flexind.fallbacks import background, cpp_wrapper, cuda, elf
from flexind.fallbacks.signature import Signature, arguments
from flexind.templates.device import Device, Vendor
from flexind.templates.launch import Descriptor, Kernel, Launch, Pointer, Scalar
from flexind.templates.tensor import Tensor

triton = pytest.importorskip("triton")

STREAM = 0x5EA
SOURCE = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

@gluon.jit
def fill(map):
    store(map, [0] * len(map.block_type.shape), gl.allocate_shared_memory(map.dtype, map.block_type.shape, map.layout))

@gluon.jit(do_not_specialize=["small", "large"])
def flexind_probe(a, small: gl.int32, b, single: gl.float32, c, out, d, large: gl.int64, odd, double: gl.float64):
    fill(a)
    fill(b)
    fill(c)
    fill(d)
    gl.store(out, small + single + large + double + gl.load(odd))
"""


def probe():
    tensors = {
        "a": torch.empty(2, 300, 3, 128, dtype=torch.bfloat16).transpose(1, 2),
        "b": torch.empty(1, 1, 5, 70, 16, dtype=torch.float16).expand(4, 1, -1, -1, -1),
        "c": torch.empty(9, 40),
        "d": torch.empty(77, dtype=torch.int32),
        "out": torch.empty(1),
        "odd": torch.empty(2)[1:],
    }
    a, b, c, d, out, odd = (Tensor(n, t.dtype, t.shape, t.stride(), t.data_ptr() % 16 == 0) for n, t in tensors.items())
    parameters = (
        Descriptor(a, (1, 1, 256, 128)),
        Scalar(-3),
        Descriptor(b, (1, 1, 1, 64, 16)),
        Scalar(0.1, torch.float32),
        Descriptor(c, (8, 16)),
        Pointer(out, writes=True),
        Descriptor(d, (64,)),
        Scalar(1 << 40, torch.int64),
        Pointer(odd),
        Scalar(0.1, torch.float64),
    )
    kernel = Kernel("flexind_probe", "gluon", SOURCE, (("launch_pdl", True), ("num_warps", 8)))
    return Launch(kernel, parameters, (5, 2)), tensors


def launch_with_triton(launch, tensors, folder):
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    def value(parameter):
        if isinstance(parameter, Scalar):
            return parameter.value
        tensor = tensors[parameter.tensor.name]
        if isinstance(parameter, Pointer):
            return tensor
        layout = gl.NVMMASharedLayout.get_default_for(list(parameter.box), getattr(gl, str(tensor.dtype)[6:]))
        return TensorDescriptor.from_tensor(tensor, list(parameter.box), layout)

    triton.knobs.nvidia.libcuda_path = folder
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    entry = fallbacks.jit.function(launch.kernel)
    return entry[launch.grid](*map(value, launch.parameters), **fallbacks.jit.options(launch.kernel))


SHIMS = f"""
#include <stdint.h>
typedef void* AtenTensorHandle;
static int aoti_torch_get_device_index(AtenTensorHandle, int32_t* device) {{ return *device = 0; }}
static int aoti_torch_get_current_cuda_stream(int32_t, void** stream) {{ return *stream = (void*){STREAM}, 0; }}
"""


def launch_as_a_package(launch, tensors, folder):
    signature, library = Signature.of(launch), f"{folder}/package.so"
    function = cpp_wrapper.gpu_function("probe", signature, cuda.binary(signature, 90))
    values = [f"(void*){tensors[v.name].data_ptr()}" if isinstance(v, Tensor) else str(v) for v in arguments(launch)]
    entry = f'extern "C" int run() {{ const char* error; return probe({", ".join(values)}, nullptr, &error); }}'
    source = SHIMS + cuda.LAUNCHER.read_text() + function + entry
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=source, text=True, check=True)
    assert ctypes.CDLL(library).run() == 0


def check_launcher():
    from mock_cuda import MockDriver

    driver = MockDriver()
    launch, tensors = probe()
    compiled = fallbacks.cross_compile(launch, Device(Vendor.NVIDIA, "sm_90"))
    driver.expect_parameters_of(compiled.asm["ptx"])
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = mock.Mock(), lambda _: STREAM
    function = cuda.start(Signature.of(launch), 90)()

    def run(launch=launch, device=0, **changed):
        given = tensors | changed
        values = [given[value.name].data_ptr() if isinstance(value, Tensor) else value for value in arguments(launch)]
        torch._C._cuda_getDevice.return_value = device
        with ThreadPoolExecutor() as new_thread:
            new_thread.submit(function, *values).result()
        return driver.take_log()

    ours = run()
    assert len(ours) == 6 and run() == ours[1:], "the module is loaded once, and each thread gets a context"
    assert run(device=1) == ["load in context 0x2", *ours[1:]]
    assert run(replace(launch, grid=(5, 0))) == []
    assert launch_with_triton(launch, tensors, driver.folder).asm["ptx"] == compiled.asm["ptx"]
    assert driver.take_log() == ours
    launch_as_a_package(launch, tensors, driver.folder)
    assert driver.take_log() == ours

    def changed(index, parameter):
        return replace(launch, parameters=(*launch.parameters[:index], parameter, *launch.parameters[index + 1 :]))

    c = launch.parameters[4]
    assert "[1 0 8 1]" in run(changed(4, replace(c, tensor=replace(c.tensor, sizes=(1, 40), strides=(7, 1)))))[2]
    with pytest.raises(RuntimeError, match="dimension 0 of parameter 4: size 9, stride 41"):
        run(changed(4, replace(c, tensor=replace(c.tensor, strides=(41, 1)))))
    with pytest.raises(RuntimeError, match="parameter 1 is 2147483648, which exceeds 32 bits"):
        run(changed(1, Scalar(1 << 31)))
    with pytest.raises(RuntimeError, match="parameter 5 at a multiple of 16 bytes"):
        run(out=tensors["odd"])
    with pytest.raises(RuntimeError, match=r"the grid \(1, 65536, 1\) exceeds"):
        run(replace(launch, grid=(1, 65536)))
    with pytest.raises(TypeError, match="cannot be interpreted as an integer"):
        run(changed(1, Scalar(0.5)))
    with pytest.raises(TypeError, match="values, not 3"):
        function(1, 1, 1)
    driver.arch.value = 80
    with pytest.raises(RuntimeError, match="flexind_probe: compiled for sm_90, but GPU 2 is sm_80"):
        run(device=2)


def check_damaged_cache():
    cache, signature = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]), Signature.of(probe()[0])
    whole = cuda.binary(signature, 90)
    (library,) = (source.with_suffix(".so") for source in cache.glob("*/*.c"))
    for path in (library, *cache.rglob("flexind_probe.cubin")):
        half = path.read_bytes()[: path.stat().st_size // 2]
        path.unlink()  # This process has the library mapped.
        path.write_bytes(half)
    background.start.cache_clear()
    cuda.binder.cache_clear()
    assert cuda.binder() and elf.is_whole(library.read_bytes()) and not elf.is_whole(half)
    assert cuda.binary(signature, 90) == whole


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver takes the mock's place")
def test_launcher_asks_the_driver_what_triton_does(run_python, tmp_path):
    script = "import test_cuda_launcher as tests; tests.check_launcher(); tests.check_damaged_cache()"
    run_python(script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path / "triton"))
