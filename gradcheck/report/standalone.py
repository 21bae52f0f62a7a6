"""Source code that opens a backend without gradcheck, and calls it `backend`."""

import ast
import os
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.resources import files

import onnx

from gradcheck.backends import BUILTINS
from gradcheck.backends.loading import ENTRY_POINT_GROUP
from gradcheck.protos import all_nodes
from gradcheck.suite import Config

# What a maintainer of these engines would write. Their adapters also serve cases that need more.
_ONNXRUNTIME = """\
import onnxruntime


class backend:
    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
        providers = ["CPUExecutionProvider"]
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)

    def run(self, values):
        return self.session.run(None, dict(zip(inputs, values)))


backend.prepare = backend"""
_REFERENCE = """\
from onnx.reference import ReferenceEvaluator


class backend(ReferenceEvaluator):
    def run(self, values):
        return super().run(None, dict(zip(inputs, values)))


backend.prepare = backend"""
_USERS = """\
{path}backend = importlib.import_module({module!r}){attribute}
backend = backend() if isinstance(backend, type) else backend"""

# What stands in for the parts of gradcheck that are too large to carry along.
_STAND_INS = {
    "InputError": "InputError = ValueError",
    "BackendError": "BackendError = RuntimeError",
    "UnsupportedError": "UnsupportedError = NotImplementedError",
    "inline_functions": "from onnx.inliner import inline_local_functions as inline_functions",
    "Evaluator": '''\
class Evaluator:
    """Runs the engine's graph on onnxruntime, or on onnx.reference where that cannot."""

    def __init__(self, model, rounded):
        self.model = model

    def run(self, feeds):
        import onnxruntime
        from onnx.reference import ReferenceEvaluator

        try:
            results = onnxruntime.InferenceSession(self.model.SerializeToString()).run(None, feeds)
        except Exception:
            results = ReferenceEvaluator(self.model).run(None, feeds)
        return dict(zip([it.name for it in self.model.graph.output], results))''',
}


def opening(config: Config, *, plain_types: bool, model: onnx.ModelProto | None = None) -> str:
    """`plain_types` says that numpy has the type of every input and output by itself.

    With a `model`, a framework's table of operators keeps only the rows that it needs.
    """
    spec = config.backend
    if spec in ("onnxruntime", "onnxruntime-noopt") and plain_types:
        return _ONNXRUNTIME.format(level="ORT_ENABLE_ALL" if spec == "onnxruntime" else "ORT_DISABLE_ALL")
    if spec == "reference":
        return _REFERENCE
    if spec not in BUILTINS:
        return _users(config)
    module, _, name = BUILTINS[spec].adapter.partition(":")
    if spec == "precise":  # this backend is gradcheck
        return f"from gradcheck.backends.adapters.{module} import {name}\n\nbackend = {name}()"
    if name.isupper():
        return f"from gradcheck.backends.adapters.{module} import {name} as backend"
    inliner = _Inliner(model and {node.op_type for node in all_nodes(model.graph, *model.functions)})
    inliner.need(f"gradcheck.backends.adapters.{module}", name)
    return "\n\n\n".join(["\n".join(inliner.imports), *inliner.definitions, f"backend = {name}()"])


def _users(config: Config) -> str:
    module, _, attribute = config.backend.partition(":")
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=config.backend):
        module, attribute = entry.module, entry.attr or ""
    folders = [os.getcwd(), *([os.path.abspath(config.path.parent)] if config.path else [])]
    found = [folder for folder in folders if PathFinder.find_spec(module.partition(".")[0], [folder])]
    path = f"sys.path[:0] = [os.getcwd(), {found[0]!r}]  # where the backend's module is\n" if found else ""
    return "import importlib\n\n" + _USERS.format(
        path=path, module=module, attribute=attribute and f".{attribute}"
    )


class _Inliner:
    """Collects a definition of an adapter with all that it uses, without importing the engine."""

    def __init__(self, operators: set[str] | None) -> None:
        self._operators = operators
        self.imports: dict[str, None] = {}
        self.definitions: list[str] = []
        self._seen: set[tuple[str, int]] = set()
        self._modules: dict[str, tuple[list[str], list[ast.stmt]]] = {}

    def need(self, module: str, name: str) -> None:
        if not module.startswith(("gradcheck.backends.", "gradcheck.protos")):
            if _STAND_INS[name] not in self.definitions:
                self.definitions.append(_STAND_INS[name])
            return
        if module not in self._modules:
            *folders, stem = module.split(".")[1:]
            text = files("gradcheck").joinpath("/".join([*folders, f"{stem}.py"])).read_text(encoding="utf-8")
            self._modules[module] = text.splitlines(), ast.parse(text).body
            for statement in self._modules[module][1][1:]:  # after the docstring
                if not _bound(statement) and not _is_text(statement):
                    self._copy(module, statement)  # it is there for its effect
        for statement in self._modules[module][1]:
            if name in _bound(statement):
                self._bring(module, statement, name)

    def _bring(self, module: str, statement: ast.stmt, name: str) -> None:
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("gradcheck"):
            self.need(statement.module or "", name)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            self.imports[ast.unparse(statement)] = None
        else:
            self._copy(module, statement)

    def _copy(self, module: str, statement: ast.stmt) -> None:
        if (module, statement.lineno) in self._seen:
            return
        self._seen.add((module, statement.lineno))
        pruned = self._prune(statement)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                self.need(module, node.id)
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        text = "\n".join(self._modules[module][0][first - 1 : statement.end_lineno])
        self.definitions.append(ast.unparse(statement) if pruned else text)

    def _prune(self, statement: ast.stmt) -> bool:
        """Whether it is a table of operators, from which those that are not needed have now gone."""
        match statement:
            case ast.AnnAssign(annotation=ast.Name(id="Table"), value=ast.Dict() as table) if self._operators:
                rows = zip(table.keys, table.values, strict=True)
                kept = [
                    (key, it) for key, it in rows if key is None or ast.literal_eval(key) in self._operators
                ]
                table.keys, table.values = [key for key, _ in kept], [it for _, it in kept]
                return True
        return False


def _bound(statement: ast.stmt) -> set[str]:
    """The names that a statement at the top of a module defines."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.Assign(targets=targets):
            names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
            return {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return set()


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
