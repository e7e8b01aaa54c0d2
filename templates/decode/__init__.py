"""The template for few queries on many keys, where the time goes into reading the cache."""

from flexind.templates.decode.recipes import alternatives, forward

__all__ = ["alternatives", "forward"]
