"""Every TensorRT name that ptrt uses exists in the real bindings. .ci/tensorrt-names runs this on 10.3 and 11.

The names are read from the source, so it must call TensorRT's objects by the variable names in CLASSES.
"""

import ast
import importlib
import os
from functools import reduce
from pathlib import Path

import pytest

SOURCES = sorted((Path(__file__).parents[3] / "runtime/backends/cuda/engines").glob("*.py"))
CLASSES = {
    "trt": (),
    "builder": ("Builder",),
    "parser": ("OnnxParser",),
    "refitter": ("Refitter",),
    "parser_refitter": ("OnnxParserRefitter",),
    "config": ("IBuilderConfig",),
    "profile": ("IOptimizationProfile",),
    "timing_cache": ("ITimingCache",),
    "_runtime": ("Runtime",),
    "_engine": ("ICudaEngine",),
    "context": ("IExecutionContext",),
    "_runtime_config": ("IRuntimeConfig",),
    "_runtime_cache": ("IRuntimeCache",),
}


@pytest.fixture(scope="module")
def trt():
    if module := os.environ.get("PTRT_TEST_BINDINGS"):
        return importlib.import_module(module)
    return pytest.importorskip("tensorrt_rtx")


def accesses(trt):
    """Each chain of attributes, such as ("self", "_engine", "create_execution_context")."""
    for path in SOURCES:
        if path.name != "rtx.py" or "rtx" in trt.__name__:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute):
                    yield tuple(ast.unparse(node).split("."))


def tensorrt_name(chain):
    start = next((index for index, word in enumerate(chain[:-1]) if word in CLASSES), None)
    return None if start is None else CLASSES[chain[start]] + chain[start + 1 :]


def test_every_name_exists(trt):
    used = set(filter(None, map(tensorrt_name, accesses(trt))))
    assert {("IExecutionContext", "execute_async_v3"), ("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")} < used
    assert [name for name in used if reduce(lambda owner, word: getattr(owner, word, None), name, trt) is None] == []


def test_no_call_escapes_the_check(trt):
    classes = [value for value in vars(trt).values() if isinstance(value, type)]
    theirs = {name for one in classes for name in vars(one) if "_" in name and not name.startswith("_")}
    assert [chain for chain in accesses(trt) if chain[-1] in theirs and not tensorrt_name(chain)] == []


def test_the_signatures_that_changed_between_releases(trt):
    assert "strategy:" in trt.ICudaEngine.create_execution_context.__doc__
    assert "size:" in trt.IExecutionContext.set_device_memory.__doc__.splitlines()[0]
    assert trt.IBuilderConfig.max_aux_streams.fset
