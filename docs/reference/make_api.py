"""Writes api.md from the docstrings of the public names. `make format` runs it."""

import inspect
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp

import jaxreduce as jr

PAGE = Path(__file__).with_name("api.md")

HEAD = """# API

This page is generated from the docstrings by `make_api.py`. The examples use
`import jaxreduce as jr`. [Options and settings](options.md) describes the keyword options, and the
[support matrix](support.md) says where each function is native."""

SECTIONS = {
    "Whole programs": "enable disable compare Comparison",
    "Whole functions": "swap_psum Transfer explain Explanation Row",
    "Collectives": "psum pmean pvary pmax pmin psum_scatter all_gather barrier",
    "Exchanges": "all_to_all ragged_all_to_all ppermute moe_dispatch moe_combine Routing",
    "Error feedback": "psum_with_feedback quantization_error error_feedback FeedbackState",
    "Matmuls": "all_gather_matmul matmul_psum_scatter async_input_matmul ragged_dot",
    "Layers": "psum_dot_general all_gather_dot_general psum_rms_norm",
    "FP8": "quantize_fp8 dequantize_fp8",
    "Failures and memory": "check release",
}


def signature(function: Any) -> str:
    """Without annotations, and wrapped if it is long."""
    typed = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in typed.parameters.values()]
    arguments = str(inspect.Signature(parameters))[1:-1]
    for dtype in (jnp.float32, jnp.float8_e4m3fn):
        arguments = arguments.replace(repr(dtype), f"jnp.{jnp.dtype(dtype).name}")
    if len(arguments) > 70:
        arguments = "\n    " + arguments.replace(", *, ", ", *,\n    ") + "\n"
    return f"jr.{function.__name__}({arguments})"


def entry(name: str) -> str:
    value = getattr(jr, name)
    text = inspect.cleandoc(value.__doc__)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^  (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    call = "" if inspect.isclass(value) else f"```\n{signature(value)}\n```\n\n"
    return f"### `{name}`\n\n{call}{text}"


def page() -> str:
    parts = [HEAD]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(entry, names.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
