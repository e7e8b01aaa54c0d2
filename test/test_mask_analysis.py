"""The tests of a rectangle against brute force."""

import operator
import random

import pytest
import torch
from mod_programs import domain, eager, evaluate, translate

from flexind.templates.mods.rectangles import rectangle_tests

SHAPE = (2, 2, 40, 48)


def decide(mask, captures, sides, *, summarise):
    """For each rectangle of the (first, last) pairs in `sides`: the two tests, then the two truths."""
    program = translate("mask", mask, captures, SHAPE)
    grid = dict(zip(("b", "h", "q", "kv"), torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij"), strict=True))
    keep = eager(mask, captures, shape=SHAPE)
    if program is None:
        assert keep.all()
        return keep, keep, keep, keep
    assert torch.equal(evaluate([program.result], grid, captures)[0].expand(SHAPE), keep)

    def along(side, values, reduce):
        axis = 2 + (side == "kv")
        return torch.cat([reduce(values.narrow(axis, a, z - a + 1), axis, True) for a, z in sides[side]], axis)

    tests = rectangle_tests(program, domain(SHAPE), summarise=summarise)
    arguments = {"b": grid["b"][..., :1, :1], "h": grid["h"][..., :1, :1]}
    for side, shape in (("q", (-1, 1)), ("kv", (1, -1))):
        arguments[f"{side}_first"], arguments[f"{side}_last"] = (t.view(shape) for t in torch.tensor(sides[side]).T)
    for summary in tests.summaries:
        values = evaluate([summary.term], grid, captures)[0]
        values = values[..., :1] if summary.side == "q" else values[..., :1, :]
        arguments[summary.name] = along(
            summary.side, values, {"minimum": torch.amin, "maximum": torch.amax}[summary.reduction]
        )
    truths = [along("q", along("kv", keep, reduce), reduce) for reduce in (torch.any, torch.all)]
    return torch.broadcast_tensors(*evaluate([tests.may_keep_any, tests.keeps_all], arguments, captures), *truths)


def tables(generator=None):
    documents = (torch.rand(48, generator=generator) < 0.1).cumsum(0)
    extremes = torch.tensor([-(2**63), 2**63 - 1, 2**62, 5, -7, 2**31])[torch.randint(6, (48,), generator=generator)]
    times = torch.rand(48, generator=generator).cumsum(0)
    times[[7, 20, 33]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return documents, extremes, times, torch.tensor([13, -3])


def random_number(rng, depth):
    """A function of a mask's arguments."""
    if depth == 0:
        number = rng.choice([-9, -2, 1, 3, 4, 7, 16, 2**30, 2**61])
        leaves = [
            *[lambda a: a[2], lambda a: a[3]] * 5,
            lambda a: a[1] * 0 + number,
            lambda a: a[1] + number,
            lambda a: a[4][a[2]],
            lambda a: a[4][a[3]],
            lambda a: a[5][a[3]],
            lambda a: a[5][a[0]],
            lambda a: a[7][a[0]],
        ]
        return rng.choice(leaves)
    x, y, test = random_number(rng, depth - 1), random_number(rng, rng.randrange(depth)), random_test(rng, depth - 1)
    divisor = rng.choice([2, 3, 5, 8, 12, -4, -7])
    binary = rng.choice([operator.add, operator.sub, operator.sub, operator.mul, torch.minimum, torch.maximum])
    return rng.choice(
        [
            *[lambda a: binary(x(a), y(a))] * 5,
            lambda a: x(a) // divisor,
            lambda a: x(a) % divisor,
            lambda a: x(a) * divisor,
            lambda a: x(a) % (y(a) % 9 + 1) + x(a) // (a[1] + 2),
            lambda a: x(a).abs(),
            lambda a: x(a) ** 2,
            lambda a: x(a).long().int().long() ^ divisor,
            lambda a: torch.where(test(a), x(a), y(a)),
        ]
    )


def random_test(rng, depth):
    x, y = random_number(rng, depth), random_number(rng, rng.randint(0, depth))
    compare = rng.choice([operator.lt, operator.le, operator.ge, operator.eq, operator.ne])
    return rng.choice(
        [
            *[lambda a: compare(x(a), y(a))] * 5,
            lambda a: compare(x(a) * 0.3 - a[6][a[3]], y(a).float().sqrt()),
            lambda a: compare((x(a) / y(a)).floor(), a[6][a[2]].abs()),
        ]
    )


def random_mask(rng):
    first, second = random_test(rng, rng.randint(1, 2)), random_test(rng, 1)
    join = rng.choice([operator.and_, operator.or_, operator.xor, lambda x, y: x & ~y, lambda x, y: x])
    return lambda *arguments: join(first(arguments), second(arguments))


@pytest.mark.parametrize("draws", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_random_masks_are_judged_conservatively(draws):
    decided = []
    for seed in range(draws):
        rng = random.Random(seed)
        sides = {}
        for side, length in (("q", SHAPE[2]), ("kv", SHAPE[3])):
            firsts = [rng.randrange(length) for _ in range(12)]
            sides[side] = [(first, min(first + rng.choice([0, 1, 3, 7, 20]), length - 1)) for first in firsts]
        captures = tables(torch.Generator().manual_seed(seed))
        print("seed", seed)
        may, must, some, every = decide(random_mask(rng), captures, sides, summarise=seed % 2 == 1)
        assert (may | ~some).all() and (every | ~must).all()
        decided.append((must | ~may).float().mean())
    assert torch.stack(decided).mean() > 0.4


EXACT = {
    "causal": lambda b, h, q, kv, *_: q >= kv,
    "window": lambda b, h, q, kv, *_: (q >= kv) & (q - kv < 19),
    "prefix": lambda b, h, q, kv, *_: (q >= kv) | (kv < 8),
    "chunks": lambda b, h, q, kv, *_: q // 12 == kv // 12,
    "grid": lambda b, h, q, kv, *_: ((q // 16 - kv // 16).abs() <= 1) & ((q % 16 - kv % 16).abs() <= 4),
    "negative remainder": lambda b, h, q, kv, *_: (q - kv) % 24 < 12,
    "disc": lambda b, h, q, kv, *_: ((q - 20) ** 2 + (kv - 20) ** 2).sqrt() < 14.5,
    "offset by batch": lambda b, h, q, kv, documents, extremes, times, offsets: q + offsets[b] >= kv,
    "documents": lambda b, h, q, kv, documents, *_: (documents[q] == documents[kv]) & (q >= kv),
}


@pytest.mark.parametrize("name", EXACT)
def test_common_masks_are_judged_exactly(name):
    sides = {"q": [(i, i + 3) for i in range(0, 40, 4)], "kv": [(i, i + 3) for i in range(0, 48, 4)]}
    may, must, some, every = decide(EXACT[name], tables(), sides, summarise=name == "documents")
    assert torch.equal(may, some) and torch.equal(must, every)


def test_a_rectangle_with_a_fault_is_never_decided():
    short = [torch.zeros(30, dtype=torch.int64)]
    program = translate("mask", lambda b, h, q, kv, table: (table[kv] > 0) | (q >= 0 * kv + 8), short, SHAPE)
    tests = rectangle_tests(program, domain(SHAPE))
    corners = {"q_first": 8, "q_last": 15, "kv_first": 0, "kv_last": [29, 30]}
    may, must = evaluate([tests.may_keep_any, tests.keeps_all], {k: torch.tensor(v) for k, v in corners.items()})
    assert may.all() and must.tolist() == [True, False]
