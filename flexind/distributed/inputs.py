"""A module's inputs as DTensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._pytree import tree_map


def to_dtensors[Tree](inputs: Tree, mesh: DeviceMesh, placements: Sequence[Placement] | None = None) -> Tree:
    """Makes a DTensor of each plain tensor in nested tuples, lists and dicts. BlockMasks stay as they are.

    As in `DTensor.from_local`, each tensor is this rank's part, by default a replica, and nothing is communicated.
    """

    def convert(leaf: object) -> object:
        plain = isinstance(leaf, Tensor) and not isinstance(leaf, DTensor)
        return DTensor.from_local(leaf, mesh, placements) if plain else leaf  # type: ignore[arg-type]

    return tree_map(convert, inputs, is_leaf=lambda node: isinstance(node, BlockMask))
