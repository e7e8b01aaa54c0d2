"""Prints a launch into Inductor's C++ wrapper, as a C function that needs neither flexind nor Triton to run."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.virtualized import V

from flexind.fallbacks import cuda
from flexind.fallbacks.signature import Address, Call, Signature, Value
from flexind.fallbacks.symbols import LateLines

_CUBIN_LINE_BYTES = 1024
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def write_call(wrapper: Any, call: Call) -> None:
    signature, arch = call.signature, call.arch
    key = repr((signature, arch))
    if key not in wrapper.src_to_kernel:
        name = wrapper.src_to_kernel[key] = f"{signature.kernel.name}_{wrapper.next_kernel_suffix()}"
        if arch is None:
            wrapper.define_kernel(
                name, cpu_function(name, signature), gpu=False, cpp_definition=prototype(name, signature) + ";"
            )
        else:
            _define_for_gpu(wrapper, name, signature, arch)
    printed = [_print(value) for value in call.values]
    if arch is not None:
        printed.append(next(value.node for value in call.values if isinstance(value, Address)).get_name())
    status = f"{wrapper.src_to_kernel[key]}({', '.join(printed)}, &error)"
    failed = status if call.unless_zero == 1 else f"({cexpr(call.unless_zero)}) != 0 && {status}"
    wrapper.writeline(f"if (const char* error = nullptr; {failed}) throw std::runtime_error(error);")


def _print(value: Value) -> str:
    if isinstance(value, Address):
        start = f"{value.node.codegen_reference()}.data_ptr()"
        return start if value.offset_bytes == 0 else f"(char*){start} + ({cexpr(value.offset_bytes)})"
    if not isinstance(value, float):
        return cexpr(value)
    return repr(value) if math.isfinite(value) else repr(value).upper().replace("INF", "INFINITY")


def prototype(name: str, signature: Signature) -> str:
    """It returns 0, or 1 with the reason in `error`. A GPU's function runs on the device of the tensor `place`."""
    parameters = [f"{_c_type(word)} a{index}" for index, word in enumerate(signature.words)]
    parameters += [] if signature.kernel.language == "cpp" else ["AtenTensorHandle place"]
    # Hidden, because two packages in one process number their kernels alike.
    return (
        f'extern "C" __attribute__((visibility("hidden"))) int32_t {name}({", ".join(parameters)}, const char** error)'
    )


def _c_type(word: torch.dtype | None) -> str:
    return "void*" if word is None else "double" if word.is_floating_point else "int64_t"


def cpu_function(name: str, signature: Signature) -> str:
    kernel = signature.kernel
    arguments = ", ".join(f"a{index}" for index in range(len(signature.words)))
    return (
        f"#ifndef DEFINED_{kernel.name}\n#define DEFINED_{kernel.name}\n{kernel.source}\n#endif\n"
        f"{prototype(name, signature)} {{\n"
        f"  *error = {kernel.name}({arguments});\n"
        "  return *error != nullptr;\n"
        "}\n"
    )


def _define_for_gpu(wrapper: Any, name: str, signature: Signature, arch: int) -> None:
    if cuda.LAUNCHER.name not in wrapper.src_to_kernel:
        wrapper.src_to_kernel[cuda.LAUNCHER.name] = "flexind_launch"
        wrapper.define_kernel("flexind_launch", cuda.LAUNCHER.read_text(), gpu=False)
        if V.aot_compilation:
            # Up front: on another GPU, Inductor's kernels would fail first and say less.
            check = f"flexind_check_device(&{name}_kernel, this->device_idx_)"
            wrapper.lines.insert(0, LateLines(lambda: [f"if ({check}) throw std::runtime_error(flexind_error());"]))
    wrapper.define_kernel(name, gpu_function(name, signature, cuda.binary(signature, arch)), gpu=False)


def gpu_function(name: str, signature: Signature, binary: cuda.Binary) -> str:
    # A string, which a compiler reads many times faster than a list of numbers.
    starts = range(0, len(binary.cubin), _CUBIN_LINE_BYTES)
    cubin = "".join(f'\n"{"".join(_ESCAPES[b] for b in binary.cubin[at : at + _CUBIN_LINE_BYTES])}"' for at in starts)
    parameters = ", ".join("{" + ", ".join(map(str, fields)) + "}" for fields in binary.parameters)
    words = "".join(
        f"  words[{index}].{'real = ' if _c_type(word) == 'double' else 'integer = (int64_t)'}a{index};\n"
        for index, word in enumerate(signature.words)
    )
    numbers = ", ".join(map(str, binary.numbers))
    return (
        f"alignas(64) static const char {name}_cubin[] ={cubin};\n"
        f"static const flexind_parameter {name}_parameters[] = {{{parameters}}};\n"
        f'static flexind_kernel {name}_kernel = {{"{binary.name}", {name}_cubin, {name}_parameters, {numbers}}};\n'
        f"{prototype(name, signature)} {{\n"
        f"  flexind_word words[{len(signature.words)}];\n{words}"
        "  int32_t device;\n"
        "  void* stream;\n"
        '  *error = "flexind: the current CUDA stream is unknown";\n'
        "  if (aoti_torch_get_device_index(place, &device)) return 1;\n"
        "  if (aoti_torch_get_current_cuda_stream(device, &stream)) return 1;\n"
        "  *error = flexind_error();\n"
        f"  return flexind_launch(&{name}_kernel, words, device, stream);\n"
        "}\n"
    )
