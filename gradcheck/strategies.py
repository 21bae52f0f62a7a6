"""Hypothesis strategies for valid gradient cases. docs/fuzzing.md describes them."""

from gradcheck.catalog import Case, instantiate, write_cases
from gradcheck.catalog.strategies import cases, families

__all__ = ["Case", "cases", "families", "instantiate", "write_cases"]
