"""Hypothesis strategies for valid gradient cases. docs/fuzzing.md describes them."""

from gradcheck.catalog import instantiate, write_cases
from gradcheck.catalog.strategies import cases, families

__all__ = ["cases", "families", "instantiate", "write_cases"]
