"""The case format: reading it, writing it, and expanding cases over dtypes and poses."""

from gradcheck.catalog.case import EDITION, FLOAT_TYPES, STATIC, AnyCase, Case, TensorSpec, case_id
from gradcheck.catalog.derived import derived_cases
from gradcheck.catalog.drawn_case import instantiate
from gradcheck.catalog.reader import bundled_cases, read_cases
from gradcheck.catalog.reading import parse_dtype
from gradcheck.catalog.schemas import installed_opset
from gradcheck.catalog.sizes import sized_cases
from gradcheck.catalog.writer import case_from_model, write_cases

__all__ = [
    "EDITION",
    "FLOAT_TYPES",
    "STATIC",
    "AnyCase",
    "Case",
    "TensorSpec",
    "bundled_cases",
    "case_from_model",
    "case_id",
    "derived_cases",
    "installed_opset",
    "instantiate",
    "parse_dtype",
    "read_cases",
    "sized_cases",
    "write_cases",
]
