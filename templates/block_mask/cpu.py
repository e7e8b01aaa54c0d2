"""Describes a request as the `Call` struct of block_mask.h."""

from __future__ import annotations

from flexind.templates.block_mask.request import EMPTY, FULL, PARTIAL, UNDECIDED, Request, Side
from flexind.templates.cpu.printer import print_mod
from flexind.templates.cpu.source import Parameters, Struct, braces, cpp_launch, cpp_type
from flexind.templates.launch import Recipe


def recipe(request: Request) -> Recipe:
    call, parameters = Struct("Call"), Parameters()
    verdict, summaries = request.analyse()

    def axis(side: Side) -> str:
        return braces(map(parameters.scalar, (side.length, side.block, side.blocks, side.may_be_full)))

    call.lines.append("using Real = float;")
    for name, kind in {"kUndecided": UNDECIDED, "kFull": FULL, "kEmpty": EMPTY, "kPartial": PARTIAL}.items():
        call.constant(name, kind)
    call.member("int64_t", "batch", parameters.scalar(request.domain.batch))
    call.member("int64_t", "heads", parameters.scalar(request.domain.heads))
    call.member("BlockAxis", "queries", axis(request.queries))
    call.member("BlockAxis", "keys", axis(request.keys))
    call.nest(print_mod("MaskFunction", request.mask, parameters), "mask")
    call.nest(print_mod("VerdictFunction", verdict, parameters), "verdict")
    types, values = [], []
    for number, summary in enumerate(summaries):
        term = print_mod(f"Term{number}", summary.term, parameters)
        call.lines += term.definition()
        types.append(f"BlockSummary<{term.name}, {cpp_type(summary.values.dtype)}, {str(summary.greatest).lower()}>")
        fields = [axis(summary.side), braces(term.values), parameters.pointer(summary.values, writes=True)]
        values.append(types[-1].replace(term.name, f"Call::{term.name}") + braces(fields))
    call.member(f"std::tuple<{', '.join(types)}>", "summaries", braces(values))
    call.member("int8_t*", "kinds", parameters.pointer(request.kinds, writes=True))
    outputs = [parameters.pointer(tensor, writes=True) for tensor in request.outputs]
    call.member("ListPointers", "by_query", braces(outputs[:4]))
    call.member("ListPointers", "by_key", braces(outputs[4:]))
    launch = cpp_launch("block_mask", "block_mask", "build_block_lists<Call>", call, parameters)
    return Recipe("cpu", None, (launch,), (request.kinds, *(summary.values for summary in summaries)))
