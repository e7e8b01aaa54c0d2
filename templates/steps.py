"""Pieces of a recipe that add up."""

from __future__ import annotations

from dataclasses import dataclass

from flexind.templates.launch import Launch, Recipe
from flexind.templates.tensor import Tensor


@dataclass(frozen=True)
class Steps:
    launches: tuple[Launch, ...] = ()
    scratch: tuple[Tensor, ...] = ()

    def __add__(self, later: Steps) -> Steps:
        return Steps(self.launches + later.launches, self.scratch + later.scratch)

    def recipe(self, template: str, config: object, tile: tuple[int, int] | None = None) -> Recipe:
        return Recipe(template, config, self.launches, self.scratch, tile)
