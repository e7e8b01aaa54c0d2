"""What the CPU and GPU kernels share: the lists to fill, and the mask's analysis restated on whole blocks."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from flexind.templates.device import Device
from flexind.templates.mods.build import Term, argument, constant, load, minimum, size, substitute, where
from flexind.templates.mods.program import INDICES, Mod
from flexind.templates.mods.ranges import Domain
from flexind.templates.mods.rectangles import rectangle_tests
from flexind.templates.problem import BlockList, BlockLists, Sparsity
from flexind.templates.tensor import Size, Tensor

# The kinds of block. A partial one keeps some scores and drops some, so it has the bits of both others.
UNDECIDED, FULL, EMPTY, PARTIAL = 0, 1, 2, 3


@dataclass(frozen=True)
class Side:
    """Queries or keys."""

    length: Size
    block: int
    blocks: Size
    """Enough to cover the length. Any further ones are empty."""
    may_be_full: Size
    """How many blocks, from the first, may be listed as full. The others count as partial."""


@dataclass(frozen=True)
class BlockSummary:
    """The least or greatest value of a term in each block of a side."""

    side: Side
    term: Mod
    """Its "kv" is the position on that side."""
    greatest: bool
    values: Tensor


@dataclass(frozen=True)
class Request:
    """Each list holds its blocks in ascending order, and after its count all the others, as torch's do."""

    name: str
    """Begins the names of the lists and the scratch."""
    device: Device
    domain: Domain
    mask: Mod
    queries: Side
    keys: Side
    transposed: bool = True
    """Whether `sparsity.by_key` is wanted."""

    def _tensor(self, name: str, dtype: torch.dtype, *sides: Side) -> Tensor:
        sizes = (self.domain.batch, self.domain.heads, *(side.blocks for side in sides))
        return Tensor.contiguous(f"{self.name}_{name}", dtype, sizes)

    def _lists(self, name: str, lines: Side, entries: Side) -> BlockLists:
        def block_list(kind: str) -> BlockList:
            counts = self._tensor(f"{name}_{kind}_counts", torch.int32, lines)
            return BlockList(counts, self._tensor(f"{name}_{kind}_indices", torch.int32, lines, entries))

        return BlockLists(block_list("partial"), block_list("full"))

    @property
    def sparsity(self) -> Sparsity:
        by_key = self._lists("by_key", self.keys, self.queries) if self.transposed else None
        return Sparsity(self.queries.block, self.keys.block, self._lists("by_query", self.queries, self.keys), by_key)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The tensors of `sparsity` in a BlockMask's order. The caller allocates them."""
        directions = (lists for lists in (self.sparsity.by_query, self.sparsity.by_key) if lists)
        lists = (one for direction in directions for one in (direction.partial, direction.full) if one)
        return tuple(tensor for one in lists for tensor in (one.counts, one.indices))

    @property
    def kinds(self) -> Tensor:
        return self._tensor("kinds", torch.int8, self.queries, self.keys)

    def analyse(self, *, summarise: bool = True) -> tuple[Mod, tuple[BlockSummary, ...]]:
        """The kind of the block ("q", "kv") as far as its bounds tell, and the summaries that this mod loads."""
        tests = rectangle_tests(self.mask, self.domain, summarise=summarise)
        sides, (b, h, q, kv) = {"q": self.queries, "kv": self.keys}, map(argument, INDICES)
        values: dict[Term, Term] = {}
        inside = constant(True, torch.bool)
        for name, side in sides.items():
            first = values[argument(f"{name}_first")] = argument(name) * side.block
            rest = size(side.length, torch.int32) - first
            values[argument(f"{name}_last")] = first + minimum(rest, side.block) - 1
            inside &= rest > 0
        summaries = []
        for each in tests.summaries:
            stored = self._tensor(each.name, each.term.dtype, sides[each.side])
            values[argument(each.name, stored.dtype)] = load(stored, (b, h, argument(each.side)))
            term = Mod(substitute([each.term], {q.node: kv.node})[0])
            summaries.append(BlockSummary(sides[each.side], term, each.reduction == "maximum", stored))
        decided = where(Term(tests.may_keep_any), constant(UNDECIDED, torch.int32), EMPTY)
        kind = where(inside, where(Term(tests.keeps_all), FULL, decided), EMPTY)
        (verdict,) = substitute([kind.node], {old.node: new.node for old, new in values.items()})
        return Mod(verdict), tuple(summaries)
