"""The case format: reading it, writing it, and expanding cases over dtypes and poses."""

from gradcheck.catalog.case import (
    BEYOND,
    DEFAULT_OPSET,
    DERIVED,
    EDITION,
    FLOAT_TYPES,
    POSE_KINDS,
    SIZED,
    STATIC,
    AnyCase,
    Case,
    TensorSpec,
    case_id,
    pose_kind,
)
from gradcheck.catalog.derived import derived_cases
from gradcheck.catalog.drawn_case import free_sizes, instantiate, other_inputs
from gradcheck.catalog.feeds import read_arrays, read_feeds
from gradcheck.catalog.reader import bundled_cases, bundled_operators, read_cases
from gradcheck.catalog.reading import parse_dtype, parse_type, read_toml
from gradcheck.catalog.schemas import installed_opset, operators_in, standard_operators
from gradcheck.catalog.sizes import sized_cases
from gradcheck.catalog.training import TrainingCase, training_cases
from gradcheck.catalog.values import Array, derive_seed, numpy_type
from gradcheck.catalog.writer import case_from_model, faithful_text, write_cases

__all__ = [
    "BEYOND",
    "DEFAULT_OPSET",
    "DERIVED",
    "EDITION",
    "FLOAT_TYPES",
    "POSE_KINDS",
    "SIZED",
    "STATIC",
    "AnyCase",
    "Array",
    "Case",
    "TensorSpec",
    "TrainingCase",
    "bundled_cases",
    "bundled_operators",
    "case_from_model",
    "case_id",
    "derive_seed",
    "derived_cases",
    "faithful_text",
    "free_sizes",
    "installed_opset",
    "instantiate",
    "node_tests",
    "numpy_type",
    "operators_in",
    "other_inputs",
    "parse_dtype",
    "parse_type",
    "pose_kind",
    "read_arrays",
    "read_cases",
    "read_feeds",
    "read_toml",
    "sized_cases",
    "standard_operators",
    "strategies",
    "training_cases",
    "write_cases",
]
