"""Attention on DTensors: four gloo processes on loopback, and the balance of many simulated ranks."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import CPU, GPU
from oracle import dense_flex_attention
from torch.nn.attention.flex_attention import flex_attention

from flexind.distributed.balance import deal_block_mask
from flexind.distributed.masks import Mask, Mod
from flexind.distributed.shards import quotients

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}
ENVIRONMENT = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@pytest.mark.parametrize("cases", ["quick", pytest.param("slow", marks=pytest.mark.slow)])
def test_four_processes(tmp_path, cases):
    """All cases share one start, which is the larger part of their cost."""
    script, log = Path(__file__).with_name("distributed_cases.py"), tmp_path / "log"
    with log.open("a") as output:
        commands = ([sys.executable, script, str(rank), tmp_path / "store", cases] for rank in range(4))
        ranks = [subprocess.Popen(command, env=ENVIRONMENT, stdout=output, stderr=output) for command in commands]
    try:
        # The others would wait long for a rank that has failed.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert codes == [0] * 4, log.read_text()
    assert log.read_text().count(" passed") == 4 * script.read_text().count(f"def {cases}_")


@pytest.mark.slow
def test_the_example_under_torchrun():
    example = Path(__file__).parents[1] / "examples" / "distributed_block.py"
    launch = ["--master-addr=127.0.0.1", f"--nproc-per-node={1 if GPU == 'cuda' else 2}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, example]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0 and "match one device's" in done.stdout, done.stdout + done.stderr


class TwoBuckets(torch.nn.Module):
    """Each large weight fills one of DistributedDataParallel's buckets, so Dynamo splits the graph between them."""

    def __init__(self, attend):
        super().__init__()
        self.attend, self.weights = attend, torch.nn.ParameterList(torch.randn(2**18 + 1) for _ in range(2))

    def forward(self, x):
        for weight in self.weights:
            x = x * weight[:16]
            x = self.attend(x, x, x)
        return x


def test_a_model_under_distributed_data_parallel(monkeypatch):
    for name, interface in LOOPBACK.items():
        monkeypatch.setenv(name, interface)
    x, model, reference = CPU.randn(1, 2, 128, 16), TwoBuckets(flex_attention), TwoBuckets(dense_flex_attention)
    reference.load_state_dict(model.state_dict())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        for contender in (CPU.compile(wrapped, fullgraph=False), reference):
            contender(x).square().mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([weight.grad for weight in each.weights] for each in (model, reference)))


def test_compiled_quotients_reach_the_last_index():
    def gathered(table):
        return table[quotients(torch.arange(38), 16)]

    table = torch.tensor([5, 6, 7])
    assert CPU.compile(gathered)(table).tolist() == [5] * 16 + [6] * 16 + [7] * 6


def document_mask(first_key):
    """The lists of a causal mask in which each query's keys start at `first_key`, without visiting every score."""
    starts, lines = first_key.view(-1, 128), torch.arange(len(first_key) // 128)
    listed = (lines >= starts[:, :1] // 128) & (lines <= lines[:, None])
    full = (lines * 128 >= starts[:, -1:]) & (lines < lines[:, None])
    lists = tuple(
        (grid.sum(-1)[None, None], grid.int().argsort(descending=True, stable=True)[None, None])
        for grid in (listed & ~full, full)
    )
    mod = Mod(lambda b, h, q, kv: (kv >= first_key[q]) & (kv <= q))
    return Mask(len(first_key), len(first_key), 128, 128, lists, (), mod)


@pytest.mark.parametrize(
    ("mean_length", "ranks", "limit"),
    [
        *((None, ranks, 1.1) for ranks in (8, 64, 512)),
        *((n, ranks, 1.2) for n in (150, 2000, 30000) for ranks in (8, 64)),
    ],
)
def test_simulated_ranks_are_balanced(mean_length, ranks, limit):
    positions = torch.arange(131072)
    begins = torch.rand(len(positions)) < (1 / mean_length if mean_length else 0)
    first_key = (positions * begins).cummax(0).values
    deal = deal_block_mask(document_mask(first_key), ranks)
    assert torch.equal(deal.rows()[deal.places()], positions)
    keys = positions - first_key + 1
    scores = torch.stack([keys[deal.of_rank(rank).rows()].sum() for rank in range(ranks)])
    print(f"the busiest rank has {scores.max() / scores.double().mean():.3f} times the mean")
    assert scores.sum() == keys.sum() and scores.max() <= limit * scores.double().mean()
