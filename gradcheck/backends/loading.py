"""From a backend's name to the object behind it."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from gradcheck.backends.builtin import BUILTINS, Builtin
from gradcheck.errors import InputError
from gradcheck.phrases import bounded, bounded_line, did_you_mean

ENTRY_POINT_GROUP = "gradcheck.backends"
UNKNOWN_VERSION = "unknown"


def switch_off_telemetry() -> None:
    """onnxruntime and OpenVINO report usage unless these are set before they load."""
    for variable in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
        os.environ.setdefault(variable, "1")


def load(spec: object) -> tuple[Any, str, str]:
    """Resolve a name, `module[:attribute]`, a class or an object to the backend, its name and its version."""
    switch_off_telemetry()
    version = None
    if not isinstance(spec, str):
        name = _text_of(spec, "name", "__name__") or type(spec).__name__
        backend = _instantiated(spec, name)
    elif spec in BUILTINS:
        name, backend = spec, _load_builtin(BUILTINS[spec])
    else:
        target, version = _registered(spec) or (spec, None)
        name, backend = spec, _instantiated(_find(target), spec)
    if not any(offers(backend, method) for method in ("prepare", "vjp", "jvp")):
        raise InputError(
            f"{name!r} is no backend: it has neither prepare(model) nor vjp(model, inputs, cotangents, wrt) "
            "nor jvp(model, inputs, tangents)"
        )
    return backend, name, _text_of(backend, "version", "__version__") or version or _package_version(backend)


def offers(backend: object, method: str) -> bool:
    return callable(getattr(backend, method, None))


def import_module(name: str) -> ModuleType:
    """Import a module, from the current directory too, or the file at an absolute path. Each loads once."""
    switch_off_telemetry()  # It may import an engine.
    if os.path.isabs(name) and name.endswith(".py"):
        return _import_file(name)
    here = os.getcwd()
    importlib.invalidate_caches()
    # Only on a hit, so that a stray file here shadows nothing for those who do not need the directory.
    if here not in sys.path and importlib.machinery.PathFinder.find_spec(name.partition(".")[0], [here]):
        sys.path.insert(0, here)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {name!r}: {_described(error)}") from error


def _import_file(path: str) -> ModuleType:
    path = os.path.realpath(path)
    name = os.path.basename(path).removesuffix(".py")
    while name in sys.modules:  # two directories may each have a file of this name
        if os.path.realpath(getattr(sys.modules[name], "__file__", None) or name) == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"cannot import {path}: {_described(error)}") from error
    return module


def _load_builtin(builtin: Builtin) -> Any:
    module, _, attribute = builtin.adapter.partition(":")
    try:
        found = getattr(importlib.import_module(f"gradcheck.backends.adapters.{module}"), attribute)
        return found() if isinstance(found, type) else found
    except InputError:
        raise
    except Exception as error:
        advice = (
            f"It needs an environment of its own, named with --python: {builtin.install}"
            if builtin.own_interpreter
            else f"To install it, in a clone of gradcheck: {builtin.install}"
        )
        raise InputError(
            f"backend {builtin.name!r} does not load in {sys.executable} ({_described(error)}). {advice}"
        ) from error


def _registered(name: str) -> tuple[str, str | None] | None:
    """The target and version of the entry point of that name."""
    if ":" in name:
        return None
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        target = f"{entry.module}:{entry.attr}" if entry.attr else entry.module
        return target, entry.dist.version if entry.dist else None
    return None


def _find(target: str) -> Any:
    module, colon, attribute = target.partition(":")
    if module.endswith(".py") and os.path.isfile(module):
        stem = os.path.basename(module).removesuffix(".py")
        raise InputError(f"{module!r} is a file. Name its module, {stem!r}, from the directory that holds it")
    if not module or module.startswith("."):
        raise _unknown(target)
    try:
        found: Any = import_module(module)
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name == module.partition(".")[0]:
            raise _unknown(target) from None
        raise
    if colon:
        for part in attribute.split("."):
            if not hasattr(found, part):
                raise InputError(f"backend {target!r}: module {module!r} has no attribute {attribute!r}")
            found = getattr(found, part)
    return found


def _unknown(spec: str) -> InputError:
    return InputError(
        f"unknown backend {spec!r}: it is no module that can be imported, "
        f"and none of {', '.join(BUILTINS)}.{did_you_mean(spec, BUILTINS)}"
    )


def _instantiated(found: Any, name: str) -> Any:
    if not isinstance(found, type):
        return found
    try:
        return found()
    except (Exception, SystemExit) as error:
        raise InputError(f"backend {name!r} cannot be created: {_described(error)}") from error


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {bounded(str(error))}"


def _text_of(owner: object, *attributes: str) -> str | None:
    """The first of these attributes that is a string."""
    found = (getattr(owner, attribute, None) for attribute in attributes)
    return next((bounded_line(str(value)) for value in found if isinstance(value, str)), None)


def _package_version(backend: object) -> str:
    module = backend.__name__ if isinstance(backend, ModuleType) else type(backend).__module__
    own, package = (sys.modules.get(name) for name in (module, module.partition(".")[0]))
    return _text_of(own, "__version__") or _text_of(package, "__version__") or UNKNOWN_VERSION
