"""Dependencies run one way. docs/internals/architecture.md draws the same layers."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# What each layer may import besides itself.
BASE = {"compat", "compiler_compat", "placement_compat", "version"}
PLANNING = BASE | {"core", "numerics", "runtime", "planning"}
PYTHON_LAYERS = {
    "__init__": {"version"},
    "compat": set(),
    "compiler_compat": {"compat"},
    "placement_compat": {"compat"},
    "version": set(),
    "core": BASE,
    "numerics": BASE | {"core"},
    "runtime": BASE | {"core"},
    "planning": BASE | {"core", "numerics", "runtime"},
    "lowering": PLANNING,
    "ops": PLANNING | {"lowering"},
    "passes": PLANNING | {"lowering", "ops"},
    "tools": PLANNING | {"lowering", "ops", "passes", "public"},
}

HOST = {"platform", "core", "runtime"}
DEVICE = HOST | {"gpu/transport", "gpu/comm", "gpu/protocol"}
CPP_LAYERS = {
    "platform": set(),
    "core": {"platform"},
    "runtime": {"platform", "core"},
    "cpu": HOST,
    "gpu/transport": HOST,
    "gpu/comm": HOST | {"gpu/transport"},
    "gpu/protocol": HOST | {"gpu/comm"},
    "gpu/collectives": DEVICE,
    "gpu/exchanges": DEVICE | {"gpu/collectives"},
    "gpu/quantize": DEVICE,
    "gpu/gemm": DEVICE,
    "gpu/fused": DEVICE | {"gpu/collectives", "gpu/quantize", "gpu/gemm"},
}

VENDOR = re.compile(
    r"<(?:cuda|cute|cutlass|nvtx)|\b(?:cuda[A-Z:]|cu[A-Z]|nvtx|asm\b|__CUDA|__nv|__trap|__nanosleep"
    r"|__(?:ld|st)c[gs]|__reduce_|__floats?2)"
)
VENDOR_FOLDERS = ("cpp/platform/", "cpp/gpu/gemm/sm90/")  # the GEMM is for one architecture


def files(*patterns):
    found = [path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()]
    assert found
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in found}


def imports(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def python_layer(module):
    """None for another package's module."""
    assert not module.startswith("."), "a relative import"
    package, *rest = module.split(".")
    if package != "jaxreduce":
        return None
    return rest[1] if rest[:1] == ["_src"] else "public"


def cpp_layer(path):
    return "/".join(path.split("/")[: 2 if path.startswith("gpu/") else 1])


def test_python_imports_run_one_way():
    for path, text in files("jaxreduce/_src/**/*.py").items():
        layer = python_layer(path.removesuffix(".py").replace("/", "."))
        allowed = {None, layer} | (PYTHON_LAYERS[layer] if text else set())
        assert [name for name in imports(text) if python_layer(name) not in allowed] == [], path


def test_only_compat_imports_private_jax():
    private = [
        path
        for path, text in files("jaxreduce/**/*.py").items()
        if any(name.startswith(("jax._src", "jaxlib")) for name in imports(text))
    ]
    assert sorted(private) == [f"jaxreduce/_src/{name}.py" for name in sorted(BASE - {"version"})]


def test_cpp_includes_run_one_way():
    for path, text in files("cpp/**/*").items():
        layer = cpp_layer(path.removeprefix("cpp/"))
        included = set(map(cpp_layer, re.findall(r'#include "(.*)"', text)))
        assert included <= {layer} | CPP_LAYERS[layer], path


def test_only_the_platform_folder_knows_the_vendor():
    for path, text in files("cpp/**/*", "ffi/**/*").items():
        if not path.startswith(VENDOR_FOLDERS):
            assert VENDOR.findall(re.sub(r"//.*", "", text)) == [], path


@pytest.mark.parametrize("line", ["cudaFree(x)", "#include <cuda/atomic>", 'asm("")', "__ldcg(p)"])
def test_the_vendors_words_are_recognized(line):
    assert VENDOR.search(line)
