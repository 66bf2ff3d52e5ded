"""The drop-ins' signatures against the releases that they stand in for.

`scripts/test` installs those in a folder of their own, because transformers uses them wherever it
can import them. Their source is only parsed, since importing it needs a GPU.
"""

import ast
import inspect
import sys
from functools import cache
from pathlib import Path

import pytest

from chunkwise.compat import causal_conv1d, fla, mamba_ssm

UPSTREAM = Path(sys.prefix, "upstream")
SOURCES = {
    fla: (
        "fla/ops/*/*chunk.py",
        "fla/ops/*/fused_recurrent.py",
        "fla/ops/*/parallel.py",
        "fla/modules/**/*.py",
    ),
    causal_conv1d: ("causal_conv1d/causal_conv1d_*.py",),
    mamba_ssm: ("mamba_ssm/ops/triton/s*.py", "mamba_ssm/ops/triton/layernorm_gated.py"),
}
pytestmark = pytest.mark.skipif(not UPSTREAM.exists(), reason=f"{UPSTREAM} is not installed")


@cache
def upstream_functions(module):
    texts = [path.read_text() for pattern in SOURCES[module] for path in UPSTREAM.glob(pattern)]
    texts = [text for text in texts if any(f"def {name}(" in text for name in module.__all__)]
    nodes = [node for text in texts for node in ast.parse(text).body]
    return [node for node in nodes if isinstance(node, ast.FunctionDef)]


def value_of(node):
    return ast.literal_eval(ast.unparse(node).replace("float('inf')", "1e999"))


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in SOURCES for name in module.__all__]
)
def test_names_order_and_defaults_are_upstream_s(module, name):
    function = inspect.unwrap(getattr(module, name))
    [theirs] = [node for node in upstream_functions(module) if node.name == function.__name__]
    ours = inspect.getfullargspec(function)
    assert ours.args == [argument.arg for argument in theirs.args.args]
    assert list(ours.defaults or ()) == [value_of(node) for node in theirs.args.defaults]
    assert (ours.varkw is None) == (theirs.args.kwarg is None)
    # What upstream reads out of its `**kwargs` is keyword-only here.
    texts = {node.value for node in ast.walk(theirs) if isinstance(node, ast.Constant)}
    named = {argument.arg for argument in theirs.args.kwonlyargs}
    assert named <= set(ours.kwonlyargs) <= named | texts
