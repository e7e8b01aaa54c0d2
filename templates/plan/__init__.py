"""Plans attention on the device: which tiles each line visits, in what order, and under which mask bits.

The mask_mod is evaluated once for all the heads, batch entries and layers that share it, and attention kernels then
spend about one instruction on a masked score, whatever the mask reads or computes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min

from flexind.templates.device import Vendor
from flexind.templates.entry import Value, triton_launch
from flexind.templates.launch import Launch, Pointer, Scalar
from flexind.templates.lists import lists_of
from flexind.templates.mods.program import loads_by_score
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import rectangle_tests
from flexind.templates.mods.triton import BoundMod, bind, bind_nodes
from flexind.templates.overlap import can_overlap, overlap_options
from flexind.templates.plan import kernel
from flexind.templates.plan.estimate import has_undecided_edge, middle_line
from flexind.templates.plan.layout import RECORD, Plan
from flexind.templates.plan.words import WORDS_PER_ROW, Rule, Side
from flexind.templates.problem import Problem, Unsupported
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, ceil_div, divides
from flexind.templates.triton_compat import mend_interpreter

mend_interpreter()

_FEW_UNDECIDED = 4
_PROGRAMS_PER_MULTIPROCESSOR = 32
_LEAST_CAPACITY = 16
_BIT_BYTES_PER_QUERY_HEAD = 128
_STEP_BYTES = 256 * 2**20
"""Lists of steps grow with the square of the length. They may take this, or as much as the inputs take."""


@dataclass(frozen=True)
class Tiling:
    """A line holds `held` queries (or keys) and steps through the others `stepped` at a time."""

    held: int
    stepped: int
    holds_keys: bool


@dataclass(frozen=True)
class Planned:
    steps: Steps
    plan: Plan
    rule: Rule
    flags: Tensor
    """Two int32 that the planner zeroes, for the kernel that follows the plan."""
    lines: Size


def varies(problem: Problem, index: str, *, holds_keys: bool) -> bool:
    """Whether the mask differs along "b" or "h"."""
    in_mod = problem.mask_mod is not None and index in problem.mask_mod.depends_on
    return in_mod or problem.lists_vary("bh".index(index), by_query=not holds_keys)


def plan(problem: Problem, tiling: Tiling) -> Planned:
    """The stepped tile must divide the BlockMask's block."""
    sparsity, holds_keys = problem.sparsity, tiling.holds_keys
    sides = list(zip((problem.q_len, problem.kv_len), problem.blocks, strict=True))
    (held_length, held_block), (stepped_length, stepped_block) = sides[::-1] if holds_keys else sides
    held = _side(problem, held_length, tiling.held, held_block)
    stepped = _side(problem, stepped_length, tiling.stepped, stepped_block)
    spans = -(-(held.tile + held.block - math.gcd(held.tile, held.block)) // held.block)

    by_batch, by_head = (varies(problem, index, holds_keys=holds_keys) for index in "bh")
    heads = problem.heads if by_head else 1
    lines, line_steps = ceil_div(held_length, held.tile), ceil_div(stepped_length, stepped.tile)
    all_lines = (problem.batch if by_batch else 1) * heads * lines
    # The bits may take a small share of what the inputs take, so that memory stays linear in the length.
    sharers = (1 if by_batch else problem.batch) * (1 if by_head else problem.heads)
    affordable = FloorDiv(sympy.sympify(sharers * _BIT_BYTES_PER_QUERY_HEAD), sympy.Integer(4 * WORDS_PER_ROW.value))
    capacity = Min(line_steps, Max(_LEAST_CAPACITY, affordable)) if problem.mask_mod or sparsity or holds_keys else 1

    def scratch(name: str, *sizes: Size, dtype: torch.dtype = torch.int32) -> Tensor:
        return Tensor.contiguous(f"plan_{name}", dtype, (all_lines, *sizes))

    records, steps = scratch("records", RECORD.value), scratch("steps", 2, line_steps)
    inputs = sum(tensor.numel * tensor.dtype.itemsize for tensor in (problem.query, problem.key, problem.value))
    if 4 * problem.sizes.hint(steps.numel) > max(_STEP_BYTES, problem.sizes.hint(inputs)):
        raise Unsupported("at these lengths, the plan would take more memory than the inputs")
    words = scratch("words", capacity, held.tile, WORDS_PER_ROW.value)
    states = scratch("states", spans, ceil_div(stepped_length, stepped.block), dtype=torch.int8) if sparsity else None
    flags = Tensor.contiguous("plan_flags", torch.int32, (2,))
    mask = problem.mask_mod and bind(problem.mask_mod, problem.sizes, "mask")

    def records_for(*, writes: bool) -> tuple[Plan, Rule]:
        numbers = (capacity, lines, line_steps, heads if by_batch else 0, int(by_head))
        planned = Plan(*(Pointer(tensor, writes) for tensor in (records, steps, words)), *map(Scalar, numbers))
        return planned, Rule(held, stepped, holds_keys, mask, states and Pointer(states, writes), spans)

    shares_out = _shares_out(problem, holds_keys)
    tallies = scratch("tallies") if shares_out else None
    common: dict[str, Value] = dict(zip(("plan", "rule"), records_for(writes=True), strict=True))
    common |= {"heads": Scalar(heads), "tallies": tallies and Pointer(tallies, writes=True)}
    lists = lists_of(problem, by_query=not holds_keys)
    tree = common | {"bounds": _bounds(problem), "lists": lists, "flags": Pointer(flags, writes=True)}
    launches = [planner_launch(problem, "plan", kernel.plan_line, tree, all_lines, num_warps=4 if shares_out else 8)]
    if shares_out:
        launches.append(_decide_steps(problem, common, all_lines, line_steps))
    tensors = tuple(tensor for tensor in (records, steps, words, states, flags, tallies) if tensor is not None)
    return Planned(Steps(tuple(launches), tensors), *records_for(writes=False), flags, lines)


def _shares_out(problem: Problem, holds_keys: bool) -> bool:
    """An undecided step takes a microsecond or two, and a launch about as long as a few."""
    if problem.batch_invariant:  # Closing ranks orders a line's steps by how many are padding.
        return False
    few = 1 if loads_by_score(problem.mask_mod) else _FEW_UNDECIDED
    return middle_line(problem).undecided > few or has_undecided_edge(problem, holds_keys=holds_keys)


def _decide_steps(problem: Problem, common: dict[str, Value], lines: Size, line_steps: Size) -> Launch:
    """Most of its programs find nothing to do, so many must fit a multiprocessor at once."""
    wanted = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * problem.device.multiprocessors, lines)
    sharers = Min(kernel.MOST_SHARERS.value, line_steps, wanted)
    tree = common | {"sharers": Scalar(sharers)}
    limit = {"maxnreg": 64} if problem.device.vendor is Vendor.NVIDIA else {}
    return planner_launch(problem, "plan_masks", kernel.decide_steps, tree, lines * sharers, num_warps=8, **limit)


def planner_launch(
    problem: Problem, name: str, body: Value, tree: dict[str, Value], programs: Size, **options: Value
) -> Launch:
    overlapped = can_overlap(problem.device)
    options |= {"num_stages": 1, "debug": True} | overlap_options(problem.device)
    return triton_launch(name, body, tree | {"overlapped": overlapped}, (programs,), shared=True, **options)


def _side(problem: Problem, length: Size, tile: int, block: int | None) -> Side:
    return Side(Scalar(length), tile, block or tile, not divides(tile, length, problem.sizes))


def _bounds(problem: Problem) -> BoundMod | None:
    if problem.mask_mod is None:
        return None
    tests = rectangle_tests(problem.mask_mod, Domain.of(problem))
    return bind_nodes("mask_bounds", tests.arguments, (tests.may_keep_any, tests.keeps_all), problem.sizes)
