"""Imports go one way: flexind, lowerings, fallbacks, templates."""

import ast
from pathlib import Path

import pytest

LAYERS = ["lowerings", "fallbacks", "templates"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", None), name.name])) for name in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    names = {name for path in (Path(__file__).parents[1] / layer).rglob("*.py") for name in imported(path)}
    assert {name.split(".")[1] for name in names if name.startswith("flexind.")} <= set(LAYERS[LAYERS.index(layer) :])
    assert layer != "templates" or not [name for name in names if name.startswith(("torch._inductor", "torch._dynamo"))]
