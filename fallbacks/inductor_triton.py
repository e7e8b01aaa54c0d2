"""Hands a Triton kernel to Inductor's own C++ launch and packaging, which know the ROCm and XPU runtimes."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import FixedGrid
from torch.utils._sympy.functions import Min

from flexind.fallbacks import jit
from flexind.fallbacks.signature import GRID_AXES, Address, Call, Signature

# Inductor takes these from its own settings, and every other option from the kernel's config.
_SETTINGS = ("debug", "sanitize_overflow", "enable_fp_fusion")


def write_call(wrapper: Any, call: Call, device: torch.device) -> None:
    signature = call.signature
    if device.type == "cpu":
        raise RuntimeError(f"{signature.kernel.name} runs in Triton's interpreter, which a C++ wrapper cannot call")
    key = repr(signature)
    is_new = key not in wrapper.src_to_kernel
    if is_new:
        wrapper.src_to_kernel[key] = f"{signature.kernel.name}_{wrapper.next_kernel_suffix()}"
    name = wrapper.src_to_kernel[key]
    metas = _metas(name, signature, device)
    if is_new:
        wrapper.define_kernel(name, _definition(signature, metas, device))
    x, y, z, *values = (value.node if isinstance(value, Address) else value for value in call.values)
    ordered = [*values, x * Min(call.unless_zero, 1), y, z]
    wrapper.generate_kernel_call(
        name,
        [value.codegen_reference() if isinstance(value, ir.IRNode) else value for value in ordered],
        arg_types=[value.get_dtype() if isinstance(value, ir.IRNode) else type(value) for value in ordered],
        raw_args=ordered,
        raw_keys=[*metas["triton_meta"]["signature"], *[""] * GRID_AXES],
        device=device,
        **metas,
    )


def _metas(name: str, signature: Signature, device: torch.device) -> dict[str, dict[str, Any]]:
    options = jit.options(signature.kernel)
    triton_meta = {
        "signature": jit.types(signature),
        "device": DeviceProperties.create(device),
        "constants": {},
        "configs": [jit.alignments(signature)],
        "enable_fp_fusion": options["enable_fp_fusion"],
    }
    # Inductor drops the device assertions of a kernel that says it is ROCm's. Ours guard memory, so they stay.
    assertions = {"assert_indirect_indexing": options.get("debug", False), "is_hip": False}
    inductor_meta = FixedGrid.setup_grid_as_args() | TritonKernel.inductor_meta_common() | assertions
    return {"triton_meta": triton_meta, "inductor_meta": inductor_meta | {"kernel_name": name}}


def _definition(signature: Signature, metas: dict[str, dict[str, Any]], device: torch.device) -> str:
    kernel = signature.kernel
    config = {option: value for option, value in kernel.options if option not in _SETTINGS}
    keywords = "".join(f"    {key}={meta!r},\n" for key, meta in metas.items())
    source = (
        f"{kernel.source}\n{TritonKernel.gen_common_triton_imports()}\n"
        f"{kernel.name} = triton_heuristics.user_autotune(\n"
        f"    configs=[{config!r}],\n{keywords}    filename=__file__,\n    custom_kernel=True,\n"
        f")({kernel.name})\n"
    )
    return f"async_compile.triton({kernel.name!r}, '''\n{source}''', device_str={device.type!r})"
