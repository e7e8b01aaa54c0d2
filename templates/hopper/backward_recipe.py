"""The launches of a backward."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

import sympy
import torch

from flexind.templates.entry import Value, triton_launch, view
from flexind.templates.hopper import arguments, backward_kernel, mod_steps, rows, split_backward_kernel
from flexind.templates.hopper.backward_steps import Inputs, Outputs
from flexind.templates.hopper.config import ROWS, BackwardConfig, backward_config
from flexind.templates.hopper.query_gradient import Target
from flexind.templates.launch import Descriptor, Launch, Pointer, Recipe, Scalar
from flexind.templates.plan import Planned, Tiling, plan
from flexind.templates.plan.order import order_of
from flexind.templates.plan.patches import Patches
from flexind.templates.portable.recipes import recomputed_statistics
from flexind.templates.problem import Backward, Problem, Unsupported
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, ceil_div

_MOST_DIRECT_SHARES = 10
"""They at most double the rounding error of dQ, which brings it to about that of eager PyTorch in the same dtype."""
_MANY_STEPS, _STEPS_AT_ONCE = 4096, 4
_WIDE_COLUMNS = rows.WIDE_COLUMNS.value


class _Scratch(NamedTuple):
    statistics: Tensor
    wide_rows: Tensor
    wide: Tensor
    grad_key: Tensor
    grad_value: Tensor
    """With `grad_key`: the call's own, unless several jobs share a KV head."""


def backward(call: Backward, config: BackwardConfig | None = None) -> Recipe:
    problem = call.problem
    arguments.check_dtypes(problem)
    arguments.check_score_mod(problem)
    if problem.deterministic:
        raise Unsupported("it adds up dQ in no fixed order")
    scatters = has_scatters(call)
    config = config or backward_config(problem, scatters)
    if config.keys == ROWS and scatters:
        raise Unsupported("at these head dims or block sizes it has no gradients for captured tensors")
    order = order_of(problem, config.query_patches, config.key_patches, holds_keys=True)
    planned = plan(order.problem, Tiling(config.keys, config.queries, holds_keys=True))
    sharers = problem.group // config.heads_per_job
    scratch = _scratch(call, config, sharers)
    mods = mod_steps.for_backward(order.problem, planned, order.mod(call.score_grad))
    recomputing, peaks = Steps(), None
    if config.statistics == 3:
        rounded = replace(problem, score_mod=mods.as_computed, scale=1.0) if mods.as_computed else problem
        recomputing, log2_mass, peaks = recomputed_statistics(replace(call, problem=rounded))
        call = replace(call, lse_log2=log2_mass)
    launches = [_prepare(call, config, scratch, peaks), _main(call, config, planned, mods, scratch), *mods.after]
    if not _all_direct(problem, config):
        launches.append(_round(call, config, scratch))
    if sharers > 1:
        launches.append(_sum_groups(call, scratch, sharers))
    before = order.steps + planned.steps + Steps(mods.before, mods.scratch) + recomputing
    return (before + Steps(tuple(launches), scratch if sharers > 1 else scratch[:3])).recipe("hopper", config)


def has_scatters(call: Backward) -> bool:
    return call.score_grad is not None and bool(call.score_grad.scatters)


def _most_direct(config: BackwardConfig) -> int:
    """How many shares of a query's gradient may be added in the result itself. TMA cannot store a shifted patch."""
    return -1 if config.keys == ROWS or config.query_patches else _MOST_DIRECT_SHARES


def _all_direct(problem: Problem, config: BackwardConfig) -> bool:
    return problem.sizes.known(sympy.Le(problem.kv_len, _most_direct(config) * config.keys))


def _scratch(call: Backward, config: BackwardConfig, sharers: int) -> _Scratch:
    problem = call.problem
    _, steps = _steps(problem.query, config.queries, config.query_patches)
    step_rows = config.queries * sum(config.qk_parts) // _WIDE_COLUMNS

    def shares(grad: Tensor) -> Tensor:
        sizes = (problem.batch, problem.kv_heads * sharers, *grad.sizes[2:])
        return grad if sharers == 1 else Tensor.contiguous(f"{grad.name}_shares", grad.dtype, sizes)

    return _Scratch(
        Tensor.contiguous("statistics", torch.float32, (steps * config.statistics * config.queries,)),
        Tensor.contiguous("wide_rows", torch.int32, (steps,)),
        Tensor.contiguous(
            "wide_grad_query",
            torch.float32,
            ((1 if _all_direct(problem, config) else steps) * step_rows, _WIDE_COLUMNS),
        ),
        shares(call.grad_key),
        shares(call.grad_value),
    )


def _pieces(config: BackwardConfig) -> tuple[rows.Piece, ...]:
    """At least one for each consumer."""
    pieces: list[rows.Piece] = []
    for part, part_width in enumerate(config.qk_parts):
        width = min(
            part_width, ROWS // 2 if (config.qk_parts, config.queries, config.keys) == ((64,), 64, 128) else ROWS
        )
        for column, row in itertools.product(range(0, part_width, width), range(0, config.queries, ROWS)):
            offset = sum(ROWS * piece.width for piece in pieces)
            pieces.append(rows.Piece(row, sum(config.qk_parts[:part]) + column, width, part, column, offset))
    return tuple(pieces)


def _target(call: Backward, scratch: _Scratch, piece: rows.Piece) -> Target:
    wide = Descriptor(scratch.wide, (ROWS * piece.width // _WIDE_COLUMNS, _WIDE_COLUMNS), writes=True)
    return Target(piece, wide, *arguments.descriptors(call.problem, call.grad_query, ROWS, (piece.width,), writes=True))


def _wide(config: BackwardConfig, scratch: _Scratch, *, writes: bool) -> rows.Wide:
    step_size = config.queries * sum(config.qk_parts)
    return rows.Wide(Pointer(scratch.wide, writes), step_size, _pieces(config), Pointer(scratch.wide_rows, writes))


def _main(
    call: Backward, config: BackwardConfig, planned: Planned, mods: mod_steps.ModSteps, scratch: _Scratch
) -> Launch:
    problem, split = call.problem, config.keys == ROWS
    by_query, by_key = config.query_patches, config.key_patches
    step_bytes = config.queries * (6 * problem.qk_dim + 2 * problem.v_dim)
    jobs, blocks = arguments.queue(problem, planned, scratch.grad_key.sizes[1], step_bytes=step_bytes, sharing=1)
    tree = {
        "inputs": Inputs(
            arguments.descriptors(problem, problem.query, config.queries, config.qk_parts, by_query),
            arguments.descriptors(problem, problem.key, config.keys, config.qk_parts, by_key),
            arguments.descriptors(problem, problem.value, config.keys, config.v_parts, by_key),
            arguments.descriptors(problem, call.grad_out, config.queries, config.v_parts, by_query),
            Descriptor(scratch.statistics, (config.queries,)),
            Pointer(scratch.wide_rows),
            problem.group,
        ),
        "outputs": Outputs(
            _wide(config, scratch, writes=True) if split else tuple(_target(call, scratch, p) for p in _pieces(config)),
            arguments.descriptors(problem, scratch.grad_key, ROWS, config.qk_parts, by_key, writes=True),
            arguments.descriptors(problem, scratch.grad_value, ROWS, config.v_parts, by_key, writes=True),
            float(problem.scale),
        ),
        "jobs": jobs,
        "scores": mods.scores,
        "score_grad": mods.score_grad,
        "config": config,
    }
    body = split_backward_kernel.backward if split else backward_kernel.backward
    return arguments.launch("hopper_backward", body, tree, blocks, 168)


def _matrix(problem: Problem, tensor: Tensor, *, writes: bool = False) -> rows.Matrix:
    dim = int(tensor.sizes[3])
    return rows.Matrix(view(tensor, problem.sizes, writes=writes), dim, 1 << (dim - 1).bit_length())


def _steps(tensor: Tensor, step: int, cut: Patches | None = None) -> tuple[rows.Steps, Size]:
    """The tensor in steps of so many rows, and their count."""
    (batch, heads), length = tensor.sizes[:2], cut.length if cut else tensor.sizes[2]
    count = batch * heads * ceil_div(length, step)
    return rows.Steps(Scalar(count), Scalar(heads), Scalar(length), step, cut), count


def _pass(name: str, body: Value, tree: dict[str, Value], programs: Size) -> Launch:
    return triton_launch(name, body, tree, (programs,), num_warps=8, launch_pdl=True)


def _prepare(call: Backward, config: BackwardConfig, scratch: _Scratch, peaks: Tensor | None) -> Launch:
    problem, sparsity = call.problem, call.problem.sparsity
    lists = () if config.query_patches else problem.block_lists(by_query=True)
    counts = tuple(view(listed.counts, problem.sizes) for listed in lists)
    # The lists count whole blocks, which may reach past the keys.
    most_direct = 2**31 - 1 if _all_direct(problem, config) else _most_direct(config)
    blocks = (sparsity.q_block, sparsity.kv_block // config.keys) if sparsity else (1, 1)
    steps, count = _steps(problem.query, config.queries, config.query_patches)
    tree = {
        "steps": steps,
        "out": _matrix(problem, call.out),
        "grad_out": _matrix(problem, call.grad_out),
        "lse_log2": view(call.lse_log2, problem.sizes),
        "peaks": peaks and view(peaks, problem.sizes),
        "grad_lse_log2": call.grad_lse_log2 and view(call.grad_lse_log2, problem.sizes),
        "shares": rows.Shares(counts, *blocks, Scalar(ceil_div(problem.kv_len, config.keys)), most_direct),
        "statistics": Pointer(scratch.statistics, writes=True),
        "wide": _wide(config, scratch, writes=True),
        "grad_query": _matrix(problem, call.grad_query, writes=True),
    }
    return _pass("prepare_backward", rows.prepare, tree, count)


def _round(call: Backward, config: BackwardConfig, scratch: _Scratch) -> Launch:
    """With a narrow mask it finds little to do, and then takes as long as its programs take to start."""
    steps, count = _steps(call.grad_query, config.queries, config.query_patches)
    at_once = _STEPS_AT_ONCE if call.problem.sparsity and call.problem.sizes.hint(count) >= _MANY_STEPS else 1
    tree = {
        "steps": steps,
        "wide": _wide(config, scratch, writes=False),
        "grad_query": _matrix(call.problem, call.grad_query, writes=True),
        "scale": float(call.problem.scale),
        "at_once": at_once,
    }
    return _pass("round_query_gradient", rows.round_query_gradient, tree, ceil_div(count, at_once))


def _sum_groups(call: Backward, scratch: _Scratch, sharers: int) -> Launch:
    steps, count = _steps(call.grad_key, 32)
    tree = {
        "steps": steps,
        "key_shares": _matrix(call.problem, scratch.grad_key),
        "grad_key": _matrix(call.problem, call.grad_key, writes=True),
        "value_shares": _matrix(call.problem, scratch.grad_value),
        "grad_value": _matrix(call.problem, call.grad_value, writes=True),
        "count": Scalar(sharers),
    }
    return _pass("sum_groups", rows.sum_groups, tree, count)
