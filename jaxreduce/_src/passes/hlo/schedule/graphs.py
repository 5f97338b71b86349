"""Keeps parts of a program out of XLA's CUDA graphs, none of which takes a prologue."""

from jaxreduce._src.core.programs import PROLOGUE
from jaxreduce._src.passes.hlo.ir import schema
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.version import __version__

_NO_GROUPS = (  # such a prologue does nothing
    "{devices = dense<> : tensor<0xi32>, fingerprint = 0 : ui32, "
    f'group_sizes = dense<> : tensor<0xi32>, version = "{__version__}"}}'
).encode()


def new_prologue(computation: Computation, attributes: bytes) -> Message:
    return computation.make(
        "custom-call",
        schema.Shape(element_type=schema.S32, layout={}),
        custom_call_target=PROLOGUE,
        custom_call_api_version=schema.TYPED_FFI,
        custom_call_has_side_effect=True,
        backend_config=attributes,
    )


def exclude(computation: Computation, attributes: bytes = _NO_GROUPS) -> None:
    computation.arrange([new_prologue(computation, attributes), *computation.instructions])
