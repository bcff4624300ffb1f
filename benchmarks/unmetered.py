"""A second copy of the library, with its statistics cut out, to measure what they cost."""

import ast
import importlib
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any
from unittest import mock

_COUNTERS = {"busy", "elements", "errors", "executor", "_sampled"}
_CLOCKS = {"perf_counter()", "now()", "run.loop.time()"}


class _Strip(ast.NodeTransformer):
    """Removes the updates of meters, and then the clock readings that served only those."""

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target = node.target.value if isinstance(node.target, ast.Subscript) else node.target
        return ast.Pass() if getattr(target, "attr", None) in _COUNTERS else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return ast.Pass() if ast.unparse(node.targets[0]) == "meter.executor" else node

    def visit_FunctionDef(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if node.name == "_count":
            node.body = [ast.Pass()]
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        for each in ast.walk(node):
            reads_clock = isinstance(each, ast.Assign) and ast.unparse(each.value) in _CLOCKS
            if reads_clock and all(
                isinstance(t, ast.Name) and t.id not in read for t in each.targets
            ):
                each.value = ast.Constant(None)
        return node

    visit_AsyncFunctionDef = visit_FunctionDef


def unmetered_pipeline() -> ModuleType:
    """The package `pipeline` imported afresh. The one that is imported already stays as it is."""
    get_code = SourceFileLoader.get_code

    def stripped(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not name.startswith(("ops.runtime.", "ops.calls.", "ops.operators.")):
            return get_code(loader, name)
        tree = _Strip().visit(ast.parse(loader.get_data(loader.path)))
        return compile(ast.fix_missing_locations(tree), loader.path, "exec")

    with mock.patch.dict(sys.modules), mock.patch.object(SourceFileLoader, "get_code", stripped):
        for name in [name for name in sys.modules if name.split(".")[0] in ("ops", "pipeline")]:
            del sys.modules[name]
        bare = importlib.import_module("pipeline")
    with bare.Dataset.range(3).map(abs).open_sync() as stream:
        assert list(stream) == [0, 1, 2]
    assert not any(stage.elements or stage.busy_seconds for stage in stream.stats().stages)
    return bare
