"""`flexind.config`: the defaults of the options."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from flexind.lowerings.options import NAMES, Options, parse

_PREFIX = "FLEXIND_"


class Config:
    """Options as attributes. One that was not assigned follows its FLEXIND_* variable. Compilation reads them."""

    _assigned: dict[str, object]

    def __init__(self) -> None:
        vars(self)["_assigned"] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in NAMES:
            raise AttributeError(f"flexind.config has no option {name!r}. The options are: {', '.join(NAMES)}")
        return getattr(self.resolve({}), name)

    def __setattr__(self, name: str, value: object) -> None:
        self._assigned[name] = parse(name, value)

    def __delattr__(self, name: str) -> None:
        self._assigned.pop(name, None)

    def __dir__(self) -> list[str]:
        return [*NAMES, "patch"]

    def __repr__(self) -> str:
        return repr(self.resolve({}))

    @contextlib.contextmanager
    def patch(self, **options: object) -> Iterator[None]:
        """Assigns options for the length of a `with` block or a decorated function."""
        before = dict(self._assigned)
        self._assigned.update({name: parse(name, value) for name, value in options.items()})
        try:
            yield
        finally:
            vars(self)["_assigned"] = before

    def resolve(self, overrides: Mapping[str, object]) -> Options:
        return Options().updated({**_environment(), **self._assigned, **overrides})


def _environment() -> dict[str, object]:
    variables = {key: text for key, text in os.environ.items() if key.startswith(_PREFIX) and text.strip()}
    names = {key: key.removeprefix(_PREFIX).lower() for key in variables}
    return {name: parse(name, variables[key], origin=key) for key, name in names.items()}


config = Config()
