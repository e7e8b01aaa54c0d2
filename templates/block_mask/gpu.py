"""The launches that build block lists on any GPU, or in Triton's interpreter."""

from __future__ import annotations

from typing import Any

import sympy
import triton
from torch.utils._sympy.functions import Max

from flexind.templates.block_mask import kernels
from flexind.templates.block_mask.request import BlockSummary, Request, Side
from flexind.templates.entry import triton_launch
from flexind.templates.launch import Launch, Pointer, Recipe, Scalar
from flexind.templates.mods.program import Mod, loads_by_score
from flexind.templates.mods.triton import bind
from flexind.templates.overlap import can_overlap, overlap_options
from flexind.templates.problem import FEW_QUERIES
from flexind.templates.tensor import Size, ceil_div

_QUERY_TILE, _KEY_TILE = 32, 128
_LISTED_AT_ONCE = 256


def recipe(request: Request, *, shared: bool = False) -> Recipe:
    """`shared` is that of the launches, for lists that are scratch themselves."""
    sizes, sets, heads = request.domain.sizes, request.domain.batch * request.domain.heads, request.domain.heads
    axes = {"queries": _axis(request.queries, _QUERY_TILE), "keys": _axis(request.keys, _KEY_TILE)}
    rows, columns = sets * request.queries.blocks, sets * request.keys.blocks
    verdict, summaries, width = _approach(request)
    launches: list[Launch] = []

    def launch(name: str, programs: Size, tree: dict[str, Any], **options: Any) -> None:
        body = getattr(kernels, name)
        tree, options = tree | {"overlapped": can_overlap(request.device)}, options | overlap_options(request.device)
        launches.append(triton_launch(f"mask_{name}", body, tree, (programs,), shared=shared, **options))

    if summaries:
        blocks = Max(request.queries.blocks, request.keys.blocks)
        described = tuple(
            kernels.Summary(
                _axis(each.side, _KEY_TILE), bind(each.term, sizes, "mask"), each.greatest, Pointer(each.values, True)
            )
            for each in summaries
        )
        tree = {"summaries": described, "heads": Scalar(heads), "blocks": Scalar(blocks)}
        launch("summarise", sets * blocks, tree, num_warps=1)

    mods = {"mask": bind(request.mask, sizes, "mask"), "verdict": bind(verdict, sizes, "mask")}
    tree = {**mods, **axes, "heads": Scalar(heads), "kinds": Pointer(request.kinds, writes=True), "width": width}
    programs = rows * ceil_div(request.keys.blocks, width)
    launch("classify", programs, tree, num_warps=4, debug=request.mask.fault is not None)

    outputs = tuple(Pointer(tensor, writes=True) for tensor in request.outputs)
    lists = {"by_query": outputs[:4], "by_key": outputs[4:]}
    tree = {"kinds": Pointer(request.kinds), **axes, **lists, "rows": Scalar(rows), "width": _LISTED_AT_ONCE}
    launch("list_blocks", rows + columns * int(request.transposed), tree, num_warps=2)
    return Recipe("portable", None, tuple(launches), (request.kinds, *(each.values for each in summaries)))


def _approach(request: Request) -> tuple[Mod, tuple[BlockSummary, ...], int]:
    """The analysis, and the blocks for each program.

    Bounds decide most blocks at next to no cost, but none of a mask that is loaded score by score. For a few queries,
    evaluating a block costs about as much as summarising it.
    """
    verdict, summaries = request.analyse()
    if summaries and request.domain.sizes.known(request.queries.length <= FEW_QUERIES):
        return *request.analyse(summarise=False), 1
    return verdict, summaries, 1 if loads_by_score(request.mask) else 32


def _axis(side: Side, largest_tile: int) -> kernels.Axis:
    block = min(side.block, int(side.length) or 1) if sympy.sympify(side.length).is_number else side.block
    tile = min(triton.next_power_of_2(block), largest_tile)
    return kernels.Axis(Scalar(side.length), block, Scalar(side.blocks), Scalar(side.may_be_full), tile)
