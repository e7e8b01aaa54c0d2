"""The forms into which a score_mod is folded, against the mod itself."""

import pytest
import torch
from mod_programs import SHAPE, eager, evaluate, translate

from flexind.templates.mods import fold

SCALE = 0.125


def form(folded):
    if folded.values is not None:
        return "general" if folded.unbounded else "bounded"
    return "linear" if folded.linear else "relative" if folded.relative else "plain"


@pytest.mark.parametrize(
    ("expected", "score_mod"),
    [
        ("plain", lambda s, b, h, q, kv, table: s * 3 / 2),
        ("general", lambda s, b, h, q, kv, table: -s),
        ("bounded", lambda s, b, h, q, kv, table: 30 * torch.tanh(s / 30)),
        ("linear", lambda s, b, h, q, kv, table: 2 * (s - table[h, 0] * (q - kv) / 4)),
        ("relative", lambda s, b, h, q, kv, table: s / 2 + table[h, q - kv + 16]),
        ("relative", lambda s, b, h, q, kv, table: s - table[h, 0] * (q - kv).abs() * (q > kv - 3)),
        ("general", lambda s, b, h, q, kv, table: s + table[h, q + kv]),
        ("general", lambda s, b, h, q, kv, table: s + table[h, q]),
        ("general", lambda s, b, h, q, kv, table: s * table[h, q - kv + 16]),
    ],
)
def test_a_folded_mod_gives_the_same_exponent(expected, score_mod):
    table, products = torch.randn(SHAPE[1], 32), torch.randn(SHAPE) * 20
    folded = fold.exponent(translate("score", score_mod, [table]), SCALE, along="kv", tabulate=True)
    assert form(folded) == expected

    grid = dict(zip(("b", "h", "q", "kv"), torch.meshgrid(*map(torch.arange, SHAPE), indexing="ij"), strict=True))

    def value_of(node, **arguments):
        return evaluate([node], grid | {"score": products} | arguments, [table])[0]

    values, bias = value_of(folded.values.result) if folded.values else products, 0
    if folded.relative:
        values = values + value_of(folded.relative, q=grid["q"] + 3, kv=grid["kv"] + 3)
    if folded.linear:
        bias, slope = (value_of(node, kv=torch.tensor(5)) for node in folded.linear)
        values = values + slope * (grid["kv"] - 5)
    exact = eager(score_mod, [table], products * SCALE) * fold.LOG2_E
    torch.testing.assert_close(folded.factor * values + bias, exact, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("expected", "score_mod"),
    [
        (True, lambda s, b, h, q, kv, table: torch.where(q > kv, s, -1e9)),
        (True, lambda s, b, h, q, kv, table: torch.where(q > kv, s, table[0, 0])),
        (True, lambda s, b, h, q, kv, table: s + (q < kv) * table[h, 0]),
        (True, lambda s, b, h, q, kv, table: s - (q < kv) * 1000000000),
        (True, lambda s, b, h, q, kv, table: s + table[h, kv]),
        (False, lambda s, b, h, q, kv, table: torch.where(q * 4096 > kv, s, s / 2)),
        (False, lambda s, b, h, q, kv, table: s + table[h, 0] * (kv - q)),
        (False, lambda s, b, h, q, kv, table: table[h, 0] * torch.tanh(s / table[h, 0])),
    ],
)
def test_fill_values_are_told_from_slopes(expected, score_mod):
    assert fold.has_fill_value(translate("score", score_mod, [torch.randn(SHAPE[1], 32)])) == expected
