"""Nested arguments and results as leaves that are named by their paths, such as `params['w'][2]`."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

Rebuild = Callable[[Mapping[str, Any]], Any]
"""Gives the tree with some leaves replaced. A container in which none is replaced stays the same object."""
Children = tuple[dict[str, Any], Callable[[list[Any]], Any]]


def flatten(tree: Any, name: str) -> tuple[dict[str, Any], Rebuild]:
    """The leaves of a tree by path. A list of numbers is one leaf."""
    if (found := _children(tree)) is None:
        return {name: tree}, lambda values: values.get(name, tree)
    children, build = found
    parts = [flatten(child, name + key) for key, child in children.items()]
    leaves = {path: leaf for own, _ in parts for path, leaf in own.items()}

    def rebuild(values: Mapping[str, Any]) -> Any:
        return tree if values.keys().isdisjoint(leaves) else build([part(values) for _, part in parts])

    return leaves, rebuild


def holds_numbers(value: Any) -> bool:
    """Whether lists, nested or not, spell out one array."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(x, Number) or holds_numbers(x) for x in value)
    )


def _children(tree: Any) -> Children | None:
    if tree is None or hasattr(tree, "dtype") or isinstance(tree, Number | str) or holds_numbers(tree):
        return None
    if type(tree) not in (dict, list, tuple) and (registered := _registered(tree)):
        return registered
    if isinstance(tree, dict):
        return {f"[{key!r}]": x for key, x in tree.items()}, lambda items: _with_items(tree, items)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {f".{key}": getattr(tree, key) for key in tree._fields}, lambda items: type(tree)(*items)
    if isinstance(tree, list | tuple):
        return {f"[{index}]": x for index, x in enumerate(tree)}, type(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        keys = [field.name for field in dataclasses.fields(tree)]
        return {f".{key}": getattr(tree, key) for key in keys}, lambda items: _with_fields(tree, keys, items)
    return None


def _registered(tree: Any) -> Children | None:
    """One level of a container that a loaded framework knows."""
    for module in filter(None, map(sys.modules.get, ("torch.utils._pytree", "jax.tree_util"))):
        pairs, spec = module.tree_flatten_with_path(tree, is_leaf=lambda x: x is not tree)
        if not (len(pairs) == 1 and pairs[0][1] is tree):
            return {module.keystr(path): x for path, x in pairs}, spec.unflatten
    return None


def _with_items(tree: dict[Any, Any], items: Sequence[Any]) -> Any:
    other = copy.copy(tree)
    for key, item in zip(tree, items, strict=True):
        other[key] = item
    return other


def _with_fields(tree: Any, keys: Sequence[str], items: Sequence[Any]) -> Any:
    other = copy.copy(tree)
    for key, item in zip(keys, items, strict=True):
        object.__setattr__(other, key, item)
    return other
