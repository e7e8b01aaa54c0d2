"""The launches of a forward and of a backward."""

from __future__ import annotations

from dataclasses import replace

import torch

from flexind.templates.entry import Value, triton_launch, view
from flexind.templates.launch import Descriptor, Launch, Recipe
from flexind.templates.mods import fold
from flexind.templates.mods.program import Mod
from flexind.templates.mods.triton import bind
from flexind.templates.portable import arguments, backward_kernel, forward_kernel
from flexind.templates.portable.backward_kernel import KeyGradients, Rows, RowSource, Saved
from flexind.templates.portable.config import (
    BackwardConfig,
    Pass,
    Shape,
    Tiling,
    backward_config,
    forward_config,
    variants,
)
from flexind.templates.portable.errors import checked_launch
from flexind.templates.portable.exact_sums import ExactSums
from flexind.templates.portable.listing import with_lists
from flexind.templates.portable.walk import Axis
from flexind.templates.problem import Backward, Forward, Problem, score_dtype
from flexind.templates.steps import Steps
from flexind.templates.tensor import Size, Tensor, ceil_div


def forward(call: Forward, config: Tiling | None = None) -> Recipe:
    arguments.check_supported(call.problem)
    problem, listing = with_lists(call.problem)
    tiling = config or forward_config(problem.device, Shape.of(problem))
    tree, programs = _by_query(problem, tiling, checks=True)
    tree["results"] = arguments.results(call)
    options = arguments.error_options(problem, tiling)
    steps = listing + checked_launch("portable_forward", forward_kernel.forward, tree, programs, **options)
    return steps.recipe("portable", tiling, (tiling.held, tiling.stepped))


def backward(call: Backward, config: BackwardConfig | None = None) -> Recipe:
    arguments.check_supported(call.problem)
    problem, steps = with_lists(call.problem, transposed=True)
    call = replace(call, problem=problem)
    config = config or backward_config(problem.device, Shape.of(problem, call.score_grad))
    rows = Rows(_per_row(problem, "row_log2_mass"), _per_row(problem, "row_delta"), None)
    steps += Steps((), (rows.log2_mass, rows.delta))
    if problem.query.dtype == torch.float64 or fold.may_be_huge(problem) or (_is_exact(problem) and problem.score_mod):
        recomputing, log2_mass, peak = recomputed_statistics(call)
        steps, call, rows = steps + recomputing, replace(call, lse_log2=log2_mass), rows._replace(peak=peak)
    steps += _query_steps(call, config.query, rows)
    if config.value is None:
        steps += _key_steps(call, config.key, rows, Pass.GRAD_KEY_VALUE)
    else:
        steps += _key_steps(call, config.key, rows, Pass.GRAD_KEY)
        steps += _key_steps(call, config.value, rows, Pass.GRAD_VALUE)
    return steps.recipe("portable", config)


def alternatives(call: Forward | Backward) -> list[Tiling] | list[BackwardConfig]:
    device = call.problem.device
    shape = Shape.of(with_lists(call.problem)[0], call.score_grad if isinstance(call, Backward) else None)
    if isinstance(call, Forward):
        return [] if call.problem.batch_invariant else variants(device, shape, Pass.OUT, forward_config(device, shape))
    config = backward_config(device, shape)
    queries = variants(device, shape, Pass.GRAD_QUERY, config.query)
    keys = variants(device, shape, Pass.GRAD_KEY if config.value else Pass.GRAD_KEY_VALUE, config.key)
    return [*(replace(config, query=query) for query in queries[:3]), *(replace(config, key=key) for key in keys[:3])]


def _by_query(problem: Problem, tiling: Tiling, *, checks: bool) -> tuple[dict[str, Value], Size]:
    """The arguments that all kernels which hold queries take, and the number of their programs."""
    walk, tiles = arguments.walk(problem, tiling.held, tiling.stepped, by_query=True)
    order, programs = arguments.order(problem, tiles, by_query=True)
    inputs, scoring = (
        arguments.inputs(problem, walk.held, walk.stepped, tiling),
        arguments.scoring(problem, checks=checks),
    )
    return {"inputs": inputs, "scoring": scoring, "walk": walk, "order": order}, programs


def _is_exact(problem: Problem) -> bool:
    return problem.query.dtype == torch.float32 and not problem.allow_tf32


def _query_steps(call: Backward, tiling: Tiling, rows: Rows) -> Steps:
    # Where one key dominates a row, delta cancels against its term. In full fp32 both must be rounded alike.
    before = (_query_launch(call, tiling, rows, None, "delta"),) if _is_exact(call.problem) else ()
    task = "gradient" if before else "both"
    sums = ExactSums(call.problem, call.score_grad) if call.problem.deterministic and call.score_grad else None
    if sums is None or not sums.scratch:
        return Steps((*before, _query_launch(call, tiling, rows, call.score_grad, task)))
    passes = (_query_launch(call, tiling, rows, mod, task) for mod in (sums.measuring, sums.adding))
    return Steps((*before, *sums.clearing, *passes, *sums.converting), sums.scratch)


def _per_row(problem: Problem, name: str) -> Tensor:
    # Tensor maps need rows of a multiple of 16 bytes.
    sizes = (problem.batch, problem.heads, 4 * ceil_div(problem.q_len, 4))
    return Tensor.contiguous(name, score_dtype(problem.query.dtype), sizes)


def _bound_gradient(problem: Problem, mod: Mod | None) -> object:
    if mod is None or mod.passes_gradient:
        return None
    if arguments.folds_scale(problem):
        mod = fold.on_products(mod, problem.scale)
    return bind(mod, problem.sizes, kind="grad", fast=arguments.approximates(problem))


def recomputed_statistics(call: Backward) -> tuple[Steps, Tensor, Tensor]:
    """Splits each row's log-sum-exp into a base-2 mass and a peak, which is 0 unless the sum was too coarse.

    A kernel of its own: ptxas 12.8 can miscompile two wgmma loops of which the first may not run.
    """
    problem, listing = with_lists(call.problem)
    tiling, sizes = backward_config(problem.device, Shape.of(problem)).query, problem.sizes
    log2_mass, peak = _per_row(problem, "recomputed_log2_mass"), _per_row(problem, "row_peak")
    tree, programs = _by_query(problem, tiling, checks=False)
    tree["lse_log2"] = view(call.lse_log2, sizes)
    tree |= {"log2_masses": view(log2_mass, sizes, writes=True), "peaks": view(peak, sizes, writes=True)}
    launch = triton_launch("portable_statistics", backward_kernel.statistics, tree, (programs,), **tiling.options)
    return listing + Steps((launch,), (log2_mass, peak)), log2_mass, peak


def _query_launch(call: Backward, tiling: Tiling, rows: Rows, score_grad: Mod | None, task: str) -> Launch:
    problem, sizes = call.problem, call.problem.sizes
    tree, programs = _by_query(problem, tiling, checks=False)
    grad_lse = arguments.optional_view(call.grad_lse_log2, sizes)
    tree |= {
        "saved": Saved(arguments.matrix(problem, call.out), view(call.lse_log2, sizes), grad_lse),
        "grad_out": arguments.tiled(problem, call.grad_out, tree["walk"].held, tiling),
        "rows": Rows(*(arguments.optional_view(tensor, sizes, writes=True) for tensor in rows)),
        "grad_query": arguments.matrix(problem, call.grad_query, writes=True),
        "score_grad": _bound_gradient(problem, score_grad),
        "task": task,
    }
    name = "portable_delta" if task == "delta" else "portable_grad_query"
    return triton_launch(name, backward_kernel.backward_query, tree, (programs,), **tiling.options)


def _row_source(problem: Problem, tensor: Tensor, tiling: Tiling, queries: Axis) -> RowSource:
    if tiling.access != "tensor_maps" or queries.gathered or queries.tile < 32:
        return RowSource(view(tensor, problem.sizes), False)
    unpadded = replace(tensor, sizes=(*tensor.sizes[:2], problem.q_len))
    return RowSource(Descriptor(unpadded, (1, 1, queries.tile)), True)


def _key_steps(call: Backward, tiling: Tiling, rows: Rows, kind: Pass) -> Steps:
    problem = call.problem
    walk, tiles = arguments.walk(problem, tiling.held, tiling.stepped, by_query=False)
    order, programs = arguments.order(problem, tiles, by_query=False)
    score_grad = call.score_grad and replace(call.score_grad, scatters=())
    key, value = (arguments.matrix(problem, grad, writes=True) for grad in (call.grad_key, call.grad_value))
    tree = {
        "inputs": arguments.inputs(problem, walk.stepped, walk.held, tiling),
        "grad_out": arguments.tiled(problem, call.grad_out, walk.stepped, tiling),
        "rows": Rows(*(tensor and _row_source(problem, tensor, tiling, walk.stepped) for tensor in rows)),
        "grads": KeyGradients(key, value, kind is not Pass.GRAD_VALUE, kind is not Pass.GRAD_KEY),
        "scoring": arguments.scoring(problem, checks=False),
        "score_grad": _bound_gradient(problem, score_grad),
        "walk": walk,
        "order": order,
        "fused": 1 if problem.lists_vary(1, by_query=False) else problem.group,
    }
    options = arguments.error_options(problem, tiling, mods=False)
    return checked_launch(f"portable_{kind.value}", backward_kernel.backward_key, tree, programs, **options)
