"""Packages: built once each, then run at many sizes where neither flexind nor Triton can be imported."""

import functools
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU
from oracle import dense_flex_attention
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import flexind

EXAMPLES = Path(__file__).parents[1] / "examples"
DEVICES = ["cpu", *filter(None, [GPU])]
TOLERANCE = {"cpu": 1e-4, GPU: 2e-2}


def causal(b, h, q, kv):
    return q >= kv


class ThreeKinds(torch.nn.Module):
    """Flex attention with a mask built in forward, our SDPA kernel, and SDPA that only ATen's flash kernel takes."""

    def __init__(self, attention=flex_attention):
        super().__init__()
        self.attention = attention
        self.register_buffer("slopes", torch.tensor([0.01, 0.02]))

    def forward(self, q, k, v):
        length, slopes = q.shape[2], self.slopes
        q, k, v = (tensor if q.is_cpu else tensor.half() for tensor in (q, k, v))
        mask = flexind.create_block_mask(causal, None, None, length, length, device=q.device)
        x = self.attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * j + j / length, mask)
        x = F.scaled_dot_product_attention(x, k, v, is_causal=True)
        if q.is_cpu:
            wide = x.repeat(1, 1, 1, 9)
            return x + F.scaled_dot_product_attention(wide, wide, wide)[..., :64]
        return x.float() + F.scaled_dot_product_attention(x, x, x, dropout_p=1e-9)


def qkv(batch, length, device):
    return tuple(torch.randn(batch, 2, length, 64, device=device) for _ in range(3))


def expected(device, inputs):
    return ThreeKinds(dense_flex_attention).to(device)(*inputs)


@pytest.fixture(scope="module", params=DEVICES)
def package(request, tmp_path_factory):
    device, path = request.param, tmp_path_factory.mktemp("package") / "model.pt2"
    shape = {0: Dim("batch", max=8), 2: Dim("length", min=2, max=2048)}
    with torch.no_grad(), sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        program = torch.export.export(ThreeKinds().to(device), qkv(3, 300, device), dynamic_shapes=(shape,) * 3)
        settings = flexind.inductor_config(sdpa="flexind")
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)
    return device, path


SERVE = """
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

sys.modules.update(flexind=None, triton=None)
import torch
import torch._inductor.codecache

model = torch._inductor.aoti_load_package(sys.argv[1])
cases, tolerance = torch.load(sys.argv[2]), float(sys.argv[3])
device = cases[0][1].device


def check(case):
    inputs, expected = case
    torch.testing.assert_close(model(*inputs), expected, atol=tolerance, rtol=0)


def check_on_own_stream(case):
    with torch.Stream(device) if device.type != "cpu" else torch.no_grad():
        check(case)


class Heap(ctypes.Structure):
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_uint) for name in names.split()]


def bytes_in_use_after(calls):
    for _ in range(calls):
        model(*cases[1][0])
    on_device = 0 if device.type == "cpu" else torch.accelerator.memory_allocated()
    # Resident memory counts Python's pools, which fill for thousands of calls, and misses a leak into free pages.
    heap = ctypes.CFUNCTYPE(Heap)(("mallinfo", ctypes.CDLL(None)))()
    return on_device + heap.hblkhd + heap.uordblks


for case in cases:
    check(case)
with ThreadPoolExecutor(4) as threads:
    list(threads.map(check_on_own_stream, cases[:4] * 4))
before = bytes_in_use_after(100)
print(bytes_in_use_after(1000) - before)
"""


def test_five_sizes_in_a_process_without_flexind(package, run_python, tmp_path):
    device, path = package
    inputs = [qkv(batch, length, device) for batch, length in ((1, 2), (2, 17), (8, 128), (3, 300), (1, 2048))]
    strided = tuple(torch.randn(2, 40, 2, 65, device=device).transpose(1, 2)[..., 1:] for _ in range(3))
    torch.save([(case, expected(device, case)) for case in [*inputs, strided]], tmp_path / "cases.pt")
    growth = int(run_python(SERVE, path, tmp_path / "cases.pt", TOLERANCE[device], OMP_WAIT_POLICY="passive"))
    assert growth < 200_000, "one leaked output, the smallest, would be 272 bytes and a handle each call"


def test_kernels_and_fallback_are_c_calls(package):
    with zipfile.ZipFile(package[1]) as archive:
        (wrapper,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("wrapper.cpp"))
    body = wrapper[wrapper.index("::run_impl(") :]
    assert len(re.findall(r"flexind_\w*forward\w*\(.*&error\)", body)) == 2
    (flash,) = re.findall(r"aoti_torch_\w+__scaled_dot_product_flash_attention\w*\(.*", body)
    for handle in re.findall(r"&(\w+_handle)", flash):
        assert re.search(rf"RAIIAtenTensorHandle \w+\({handle}\)", body)
    assert not re.search(r"at::Tensor|std::get|std::tuple|proxy_executor_call", body)


def test_inputs_outside_the_export_are_refused(package, capfd):
    device, path = package
    model = torch._inductor.aoti_load_package(path)
    q, k, v = qkv(2, 9, device)
    for inputs, message in [
        (qkv(1, 2049, device), "input 0 has size 2049 in dimension 2, outside the exported range of 0 to 2048"),
        ((q, k[:, :, :5], v), "input 1 has size 5 in dimension 2, where the exported shapes call for 9"),
        ((q, k, v[..., :32]), "input 2 has size 32 in dimension 3, where the exported shapes call for 64"),
        (qkv(0, 9, device), "cannot run attention with a batch or a length of 0"),
        ((q, k.half(), v), "input 1 must be a 4-D torch.float32 tensor"),
        ((q, k, v[0]), "input 2 must be a 4-D torch.float32 tensor"),
    ]:
        with pytest.raises(RuntimeError) as error:
            model(*inputs)
        assert message in str(error.value) + capfd.readouterr().err
    torch.testing.assert_close(model(q, k, v), expected(device, (q, k, v)), atol=TOLERANCE[device], rtol=0)


def run_cpp_example(path, device, folder, reference):
    root, program = Path(torch.__file__).parent, folder / "run_package"
    libraries = ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{root}/lib"]
    build = ["c++", "-std=c++20", EXAMPLES / "run_package.cpp", f"-I{root}/include", f"-L{root}/lib", *libraries]
    subprocess.run([*build, "-o", program], check=True)
    printed = subprocess.run([program, path, "200"], check=True, stdout=subprocess.PIPE, text=True).stdout
    ramp = torch.arange(2 * 200 * 64, device=device).view(1, 2, 200, 64)
    out = reference(ramp.sin(), ramp.cos(), ramp.mul(0.01).sin())
    assert float(printed.split()[-1]) == pytest.approx(out.abs().mean().item(), rel=TOLERANCE[device])


@pytest.mark.slow
def test_cpp_example(package, tmp_path):
    device, path = package
    run_cpp_example(path, device, tmp_path, lambda *inputs: expected(device, inputs))


def test_export_example(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "export_package.py", tmp_path / "model.pt2"], check=True)
    reference = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    run_cpp_example(tmp_path / "model.pt2", GPU or "cpu", tmp_path, reference)


class Documents(torch.nn.Module):
    """One BlockMask is an input, and one belongs to the model."""

    def __init__(self, device, attention=flex_attention):
        super().__init__()
        self.attention = attention
        self.latents = torch.nn.Parameter(torch.linspace(-2, 2, 2 * 150 * 16, device=device).view(1, 2, 150, 16))
        groups = torch.arange(150, device=device) // 40
        self.own_mask = create_block_mask(lambda b, h, q, kv: groups[q] == groups[kv], 1, 1, 150, 150, device=device)

    def forward(self, x, *, mask):
        own = self.attention(self.latents, self.latents, self.latents, block_mask=self.own_mask)
        return self.attention(x, x, x, block_mask=mask) + own.mean(2, keepdim=True)


def documents(length, count, device):
    ids = torch.randint(count, (length,), device=device).sort().values
    prefix = torch.randint(length, (), device=device)

    def same_document(b, h, q, kv):
        return ids[q] == ids[kv]

    def mirrored_prefix(prefix, b, h, q, kv):
        return (q >= kv) | (ids.shape[0] - kv < prefix)

    mask_mod = and_masks(same_document, functools.partial(mirrored_prefix, prefix))
    mask = create_block_mask(mask_mod, None, None, length, length, device=device)
    return torch.randn(1, 2, length, 16, device=device), mask, (ids, prefix)


@pytest.mark.parametrize("device", DEVICES)
def test_block_mask_as_an_input(device, tmp_path, capfd):
    x, mask, _ = documents(50, 2, device)
    # The length is 3 s - 1, and s appears nowhere else.
    shapes = {"x": {2: 3 * Dim("s", min=1, max=1000) - 1}, "mask": None}
    path = tmp_path / "model.pt2"
    with flexind.config.patch(strict=True):
        built = flexind.aot_compile(Documents(device), (x,), {"mask": mask}, dynamic_shapes=shapes, package_path=path)
    assert built == str(path)
    model, reference = torch._inductor.aoti_load_package(path), Documents(device, dense_flex_attention)
    assert mask.mask_mod(*torch.zeros(4, dtype=torch.int32, device=device)), "the example has its own tensors back"
    for length, count in ((50, 7), (2, 1), (14, 2), (401, 5), (899, 3)):
        x, mask, captures = documents(length, count, device)
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        documented = (*lists, torch.empty(length, length, 0, dtype=torch.int32, device=device), *captures)
        torch.testing.assert_close(flexind.block_mask_inputs(mask), documented)
        torch.testing.assert_close(model(x, mask=documented), reference(x, mask=mask), atol=TOLERANCE[device], rtol=0)
    with pytest.raises(RuntimeError) as error:
        model(x, mask=flexind.block_mask_inputs(documents(401, 2, device)[1]))
    assert re.search("has size (401|899) .* call for (899|401)", str(error.value) + capfd.readouterr().err)


def test_bad_arguments(tmp_path):
    x, mask, _ = documents(50, 2, "cpu")
    with pytest.raises(TypeError, match="args must be a tuple"):
        flexind.aot_compile(torch.sin, x)
    with pytest.raises(ValueError, match=r"must end in \.pt2"):
        flexind.aot_compile(torch.sin, (x,), package_path=tmp_path / "model.zip")
    with pytest.raises(ValueError, match="must have None for a BlockMask"):
        flexind.aot_compile(Documents("cpu"), (x,), {"mask": mask}, dynamic_shapes={"x": None, "mask": {0: Dim.AUTO}})
    assert not list(tmp_path.iterdir())


WINDOW = torch.tensor(50)


class Segments:
    def __init__(self, ids):
        self.tables = {"ids": ids}

    def same(self, b, q, kv):
        return self.tables["ids"][b, q] == self.tables["ids"][b, kv]


@pytest.fixture
def export(monkeypatch):
    """What `aot_compile` would package, as a module."""

    def exported(*args, **kwargs):
        programs = []
        monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", lambda program, **_: programs.append(program))
        flexind.aot_compile(*args, **kwargs)
        return programs[0].module()

    return exported


def test_captures_are_found_wherever_a_mask_mod_keeps_them(monkeypatch, export):
    def attend(fused, masks, attention=flex_attention):
        q, k, v = fused.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return attention(q, k, v, block_mask=masks["local"])

    def inputs(batch, length, window):
        monkeypatch.setitem(globals(), "WINDOW", torch.tensor(window))
        same, sinks = Segments(torch.randint(3, (batch, length)).sort().values).same, torch.tensor(window // 10)

        def mask_mod(b, h, q, kv, *, sinks=sinks):
            return same(b, q, kv) & ((q - kv < WINDOW) | (kv < sinks))

        return torch.randn(batch, length, 96), {"local": create_block_mask(mask_mod, batch, 1, length, length, "cpu")}

    shapes = [{0: Dim("batch", max=8), 1: Dim("length", max=512)}, {"local": None}]
    model = export(attend, inputs(3, 200, 50), dynamic_shapes=shapes)
    fused, masks = inputs(2, 170, 20)
    out = model(fused, {"local": flexind.block_mask_inputs(masks["local"])})
    torch.testing.assert_close(out, attend(fused, masks, dense_flex_attention))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazily_imported_capture_and_deferred_annotations(export, monkeypatch, tmp_path):
    (tmp_path / "lazy_documents.py").write_text("import torch\nIDS = torch.arange(100) // 30")
    (tmp_path / "lazy_layer.py").write_text(
        "lazy from lazy_documents import IDS\n"
        "def same(b, h, q, kv): return IDS[q] == IDS[kv]\n"
        "def attend(x: Undefined, mask, attention): return attention(x, x, x, block_mask=mask)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import lazy_layer

    lists = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    x, mask = torch.randn(1, 2, 100, 16), BlockMask.from_kv_blocks(*lists, None, None, 128, lazy_layer.same, (100, 100))
    model = export(functools.partial(lazy_layer.attend, attention=flex_attention), (x, mask))
    lazy_layer.IDS = torch.arange(100) // 7
    out = model(x, flexind.block_mask_inputs(mask))
    torch.testing.assert_close(out, lazy_layer.attend(x, mask, dense_flex_attention))


def test_two_masks_that_share_a_capture_under_a_shapes_collection(export):
    def attend(x, whole, past, attention=flex_attention):
        return attention(attention(x, x, x, block_mask=whole), x, x, block_mask=past)

    def inputs(length):
        x, whole, _ = documents(length, 3, "cpu")
        return x, whole, create_block_mask(and_masks(whole.mask_mod, causal), None, None, length, length, "cpu")

    example, shapes = inputs(50), torch.export.ShapesCollection()
    shapes[example[0]] = {2: Dim("length", max=512)}
    model = export(attend, example, dynamic_shapes=shapes)
    x, *masks = inputs(140)
    whole, past = map(flexind.block_mask_inputs, masks)
    torch.testing.assert_close(model(x, whole, past), attend(x, *masks, dense_flex_attention))
    with pytest.raises(RuntimeError, match="were given different ones"):
        model(x, whole, flexind.block_mask_inputs(inputs(140)[2]))


def test_varlen_over_its_whole_range_and_a_branch_after_it(capfd):
    def attend(x, offsets):
        y = (varlen_attn(x, x, x, offsets, offsets, 512, 512) + x).transpose(0, 1).contiguous()
        return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))

    def inputs(*lengths):
        return torch.randn(sum(lengths), 2, 16), torch.tensor([0, *lengths]).cumsum(0).int()

    shapes = {0: Dim("tokens", max=512)}, {0: Dim("offsets", max=9)}
    model = torch._inductor.aoti_load_package(flexind.aot_compile(attend, inputs(9, 4, 7), dynamic_shapes=shapes))
    for lengths in ((9, 4, 7), (1,), (200, 101)):
        x, offsets = inputs(*lengths)
        out = torch.cat(
            [F.scaled_dot_product_attention(*[part] * 3) for part in x.transpose(0, 1).split(lengths, 1)], 1
        )
        y = out + x.transpose(0, 1)
        torch.testing.assert_close(model(x, offsets), y.sin() if y.sum() > 0 else y.cos())
    with pytest.raises(RuntimeError) as error:
        model(*inputs(0, 0))
    assert "a length of 0" in str(error.value) + capfd.readouterr().err


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), *DEVICES[1:]])
def test_a_decoding_step_on_a_growing_cache(device):
    def step(q, k, v, last, attention=flex_attention):
        mask = flexind.create_block_mask(lambda b, h, i, j: j <= last[b], 2, None, 1, k.shape[2], device=q.device)
        return attention(q, k, v, block_mask=mask, enable_gqa=True)

    def inputs(length):
        shapes = (2, 6, 1, 64), (2, 2, length, 64), (2, 2, length, 64)
        return *(torch.randn(shape, device=device) for shape in shapes), torch.randint(length, (2,), device=device)

    cache = {2: Dim("length", min=2, max=8192)}
    with flexind.config.patch(strict=True):
        path = flexind.aot_compile(step, inputs(900), dynamic_shapes=(None, cache, cache, None))
    model = torch._inductor.aoti_load_package(path)
    for case in map(inputs, (3, 900, 5001)):
        torch.testing.assert_close(model(*case), step(*case, dense_flex_attention), atol=1e-4, rtol=0)
