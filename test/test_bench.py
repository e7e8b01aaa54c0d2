"""The benchmark's workloads, its workers and its reports, and the demo and info commands."""

import contextlib
import json
import os
import re
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import create_block_mask

from flexind.__main__ import main
from flexind.bench import contenders, inputs, model, report, workers
from flexind.bench.chart import chart
from flexind.bench.contenders import Attention, parse_contender
from flexind.bench.measure import AttentionRow, Bench, Measurement, Trial
from flexind.bench.oracle import evaluate
from flexind.bench.patterns import Shape
from flexind.bench.workers import Schedule, measure_rows
from flexind.bench.workloads import parse_workload, standard_workloads

pytestmark = pytest.mark.any_torch

CPU = torch.device("cpu")


def call_of(text):
    return inputs.make_call(parse_workload(text, CPU), CPU, training=False)


def test_a_shape_is_read_as_people_type_it():
    workload = parse_workload("mine = 2, 32:8, 4:100, 192:128, Causal, FP16", CPU)
    assert (workload.name, workload.shape) == ("mine", Shape(2, 32, 8, 4, 100, 192, 128))
    assert workload.dtype == torch.float16 and workload.decodes
    assert [len(standard_workloads(torch.device(kind))) for kind in ("cpu", "cuda")] == [14, 24]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "1,2,128"], "write [NAME=]BATCH"),
        (["--shape", "1,3:2,128,16"], "a multiple of the KV heads"),
        (["--shape", "1,2,128,16,window"], "window:KEYS"),
        (["casual"], "no row matches 'casual'"),
        (["--contenders", "flexind:template=fast"], "flexind.template cannot be 'fast'"),
        (["--contenders", "stock:strict=1"], "only flexind takes options"),
        (["--json", "missing/folder/out.json"], "cannot write"),
        (["--jobs", "0"], "--jobs must be at least 1"),
        (["--mode", "model", "--kernels"], "takes neither"),
        (["--layers", "2"], "needs --mode model"),
        (["--mode", "model", "--shape", "1,2,128,15"], "an even head dim"),
        (["--device", "cuda:99"], "no device cuda:99"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_a_mask_built_in_bands_is_torchs(monkeypatch):
    monkeypatch.setattr(inputs, "_MASK_ELEMENTS_AT_ONCE", 1)
    mask = call_of("3,2,700,8,causal,docs:300,padded").block_mask
    expected = create_block_mask(mask.mask_mod, 3, 1, 700, 700, "cpu")
    for ours, theirs in zip(mask.as_tuple(), expected.as_tuple(), strict=True):
        assert torch.equal(ours, theirs) if isinstance(ours, torch.Tensor) else ours == theirs


@pytest.mark.parametrize(
    ("text", "keys_of_first_and_last_query"),
    [("1,1,256,8,natten:5", [25, 25]), ("1,1,200,8,window:7", [1, 7]), ("1,1,4:200,8,causal", [197, 200])],
)
def test_masks_mean_what_they_are_called(text, keys_of_first_and_last_query):
    assert inputs.dense_mask(call_of(text).block_mask)[0, 0, [0, -1]].sum(-1).tolist() == keys_of_first_and_last_query


def test_a_long_tail_has_one_full_sequence_and_mostly_short_ones():
    lengths = inputs.dense_mask(call_of("20,1,1:1000,8,long_tail").block_mask).sum((1, 2, 3))
    assert lengths.max() == 1000
    assert 0 < lengths.min() < lengths.median() < 200


def test_pages_hold_the_same_keys_as_a_plain_cache():
    calls = [call_of(f"3,2,1:300,8,padded,alibi{term}") for term in ("", ",paged:16")]
    for call in calls:
        call.query.zero_()
    torch.testing.assert_close(*(evaluate(call).lse for call in calls))


def test_a_wrong_result_is_reported_and_earns_no_ratio(monkeypatch):
    ignores_the_mask = Attention(torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setitem(contenders._KINDS, "flexind", lambda task, contender: ignores_the_mask)
    bench = Bench(AttentionRow(parse_workload("2,2,64,8,causal", CPU), CPU))
    for name in ("flexind", "sdpa"):
        bench.prepare(parse_contender(name))
    measurements = bench.time()
    assert [bool(cell.problem) for cell in measurements] == [True, True, False, False]
    assert report.failed(measurements) and "WRONG" in report.table(measurements)
    assert report.geometric_means(report.lines_of(measurements), "flexind")["all"] == {}


def test_ratios_and_chart():
    times = {"a<b": (1, 8, 2), "c": (2, 4, 16)}
    names = "flexind", "stock", "cudnn"
    cells = [Measurement(row, "forward", *pair) for row in times for pair in zip(names, times[row], strict=True)]
    means = report.geometric_means(report.lines_of(cells), "flexind")
    assert means["forward"] == pytest.approx({"stock": 4, "best peer": 2})
    labels = {element.text for element in ElementTree.fromstring(chart(cells, "card"))}
    assert {"a<b", "8.00", "4.00 cudnn", "2.00", "1.00 stock"} <= labels


class Misbehaving:
    """A row that does what its name says when it is timed."""

    device, phases = CPU, ("forward",)

    def __init__(self, name):
        self.name = name

    def trials(self, contender):
        yield Trial(lambda: None, [], 0)

    def times(self, runs):
        {"crashes": lambda: os._exit(7), "hangs": lambda: time.sleep(600), "works": lambda: None}[self.name]()
        return [1.0]


def test_a_crash_or_a_hang_costs_one_row(monkeypatch):
    start_timing = workers._Worker.start_timing

    def impatiently(worker):
        worker.timeout_s = 1 if worker.row.name == "hangs" else worker.timeout_s
        start_timing(worker)

    monkeypatch.setattr(workers._Worker, "start_timing", impatiently)
    rows = [Misbehaving(name) for name in ("crashes", "hangs", "works")]
    schedule = Schedule(3, 300, False, contextlib.nullcontext())
    results = measure_rows(rows, [parse_contender("stock")], schedule, print)
    assert [(cell.ms, cell.problem) for (cell,) in results] == [
        (None, "the worker process ended with code 7 while timing"),
        (None, "no answer in 1 s while timing"),
        (1.0, None),
    ]


def test_bench_checks_times_and_writes(tmp_path, capsys, native):
    files = {"--json": tmp_path / "times.json", "--chart": tmp_path / "chart.svg", "--lock": tmp_path / "lock"}
    arguments = ["--shape", "mine=2,4:2,200,64,causal,padded", "--device", native.device]
    arguments += [f"{flag}={path}" for flag, path in files.items()]
    assert main(["bench", *arguments, "--contenders", "flexind", "sdpa"]) == 0
    written = json.loads(files["--json"].read_text())
    assert [(cell["contender"], cell["phase"]) for cell in written["measurements"] if cell["ms"] > 0] == [
        (contender, phase) for contender in ("flexind", "sdpa") for phase in ("forward", "backward")
    ]
    assert written["geometric_means"]["flexind"]["all"]["best peer"] > 0
    assert "mine" in files["--chart"].read_text() and "| mine | backward |" in capsys.readouterr().out


def step_of(text, device, through_sdpa=True):
    return model.Step(parse_workload(f"{text},fp32", device), device, 2, through_sdpa)


def agree(results, expected):
    return all(verdict.passed for verdict in model.verdicts(results, expected, tolerance=1e-4))


EAGER = SimpleNamespace(compile=lambda function: function)


@pytest.mark.parametrize(("shape", "mask"), [("1,2:1,256,16,causal", "docs:50"), ("2,2:1,1:256,16", "padded")])
def test_a_models_results_show_a_wrong_mask(shape, mask):
    masked, again, unmasked = (step_of(text, CPU).compile(EAGER)() for text in (*[f"{shape},{mask}"] * 2, shape))
    assert agree(again, masked) and not agree(unmasked, masked)


def test_a_models_layers_share_one_kernel(native):
    text, device = "2,2:1,1:256,16,padded", torch.device(native.device)
    results, (code,) = run_and_get_code(step_of(text, device, through_sdpa=False).compile(parse_contender("flexind")))
    assert agree(results, step_of(text, device).compile(EAGER)())
    kernels = re.findall(r"^(\w+) = flexind_runtime.load", code, re.M)
    assert kernels and all(code.count(f"  {kernel}(") == 2 for kernel in kernels)
    assert not re.search(r"reinterpret_tensor\([^\n]*, 0\)\.data_ptr", code), "a view costs the host time"


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["--mode", "costs"], ["--mode", "model", "--layers", "2"]], ids=["costs", "model"]
)
def test_other_modes(native, arguments):
    assert main(["bench", *arguments, "--device", native.device]) == 0


@pytest.mark.slow
def test_demo(capsys):
    assert main(["demo"]) == 0
    assert "match a float64 reference" in capsys.readouterr().out


def test_info_survives_a_bad_setting(monkeypatch, capsys):
    monkeypatch.setenv("FLEXIND_TEMPLATE", "fastest")
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["torch"].startswith(torch.__version__)
    assert "FLEXIND_TEMPLATE cannot be 'fastest'" in facts["options"]
