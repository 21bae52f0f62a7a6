"""Values for a model's inputs: checking those that a caller gives, and making up the rest."""

from gradcheck.inputs.given import RuntimeValues, ShapeError, conform, to_array
from gradcheck.inputs.kinks import clear_of_kinks

__all__ = ["RuntimeValues", "ShapeError", "clear_of_kinks", "conform", "missing", "search", "to_array"]
