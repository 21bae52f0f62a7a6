"""What a function calls its arguments, which is how messages and `wrt` name them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first parameters, or x0, x1, ... if it does not show them."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        names = _of_an_operator(fn, count) or _of_an_autograd_function(fn) or _positional(fn)
    if len(names) >= count:
        return names[:count]
    return ["x"] if count == 1 else [f"x{index}" for index in range(count)]


def _positional(fn: Callable[..., Any]) -> list[str]:
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [name for name, parameter in inspect.signature(fn).parameters.items() if parameter.kind in kinds]


def _of_an_operator(fn: Any, count: int) -> list[str]:
    """A PyTorch custom op has them in its schema, or in one for each overload."""
    if not type(fn).__module__.startswith("torch."):
        return []
    operator = getattr(fn, "_opoverload", fn)
    schemas = (
        [operator._schema] if hasattr(operator, "_schema") else getattr(operator, "_schemas", {}).values()
    )
    names = (
        [argument.name for argument in schema.arguments if not argument.kwarg_only] for schema in schemas
    )
    return next((own for own in names if len(own) >= count), [])


def _of_an_autograd_function(fn: Any) -> list[str]:
    """Its `forward` takes the context first, unless it has a `setup_context` for that."""
    owner = getattr(fn, "__self__", None)
    if not (isinstance(owner, type) and hasattr(owner, "setup_context") and fn.__name__ == "apply"):
        return []
    takes_context = owner.setup_context.__module__ == "torch.autograd.function"
    return _positional(owner.forward)[takes_context:]  # type: ignore[attr-defined]
