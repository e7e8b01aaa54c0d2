"""Makes a package with attention in it check its inputs, whether our kernel or PyTorch's runs."""

from __future__ import annotations

from collections.abc import Container

from torch import fx
from torch._inductor import ir
from torch._inductor.virtualized import V

from flexind import fallbacks
from flexind.lowerings import compat


def check_inputs(graph: fx.Graph, operators: Container[object]) -> None:
    """`operators` start with a query and a key, each (batch, heads, length, head dim)."""
    if not V.aot_compilation:
        return
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in operators:
            query, key = node.args[:2]
            with graph.inserting_before(node):
                checked = graph.call_function(flexind_checked_query, (query, key))
            checked.meta.update(query.meta)
            node.update_arg(0, checked)


def flexind_checked_query(query: ir.TensorBox, key: ir.TensorBox) -> ir.TensorBox:
    # Export assumes that no dynamic size is 0, and attention kernels divide by these.
    fallbacks.check_package_inputs(query.get_device_or_error(), not_zero=[*query.get_size()[:3], key.get_size()[2]])
    return query


compat.lowering_function(flexind_checked_query, lambda query, key: query)
