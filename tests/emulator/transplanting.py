"""Runs on the emulator what the early stage makes of a program for GPUs.

XLA's CPU compiler shows that stage no plain matmuls. So its GPU compiler runs up to there, and the
edited program, which is one device's, becomes the body of a shard_map on the CPUs.
"""

import absent_gpus
import jax
import pytest
from jax._src.lib import _jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.compilation import Compilation
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late.deciding import Decider
from jaxreduce._src.runtime import discovery


def after_early_stage(lower, count, **options):
    """The serialized module. `lower` takes the devices, and `options` are those of `enable`."""
    outcomes = []

    def decide_for_the_emulator(settings, _, *rest):
        return Decider(settings, jax.devices()[:count], *rest)

    def fuse_and_stop(compilation, _, module):
        try:
            compilation.fuse(module)
            outcomes.append(module.serialize())
        except Exception as error:
            outcomes.append(error)
        raise InterruptedError("the rest of the compilation is not needed")

    with pytest.MonkeyPatch.context() as patch, jr.enable(**options):
        patch.setattr(compiling, "Decider", decide_for_the_emulator)
        patch.setattr(Compilation, "transform", fuse_and_stop)
        patch.setattr(discovery, "why_no_gemm", lambda _: None)
        patch.setattr(discovery, "most_on_one_gpu", lambda _: 1)
        with pytest.raises(jax.errors.JaxRuntimeError, match="is not needed"):
            lower(absent_gpus.devices(count)).compile()
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


def as_function(serialized):
    """From a device's shards to the list of its results."""
    results = map(shapes.type_of, shapes.parts(Module(serialized).entry.root.shape))
    types = [jax.core.ShapedArray(x.shape, x.dtype) for x in results]
    bytecode = _jax.mlir.hlo_to_stablehlo(serialized)

    def lower(context, *operands):
        symbols = context.module_context.symbol_table
        name = mlir.merge_mlir_modules(
            context.module_context.module, "fused", ir.Module.parse(bytecode), symbols
        )
        call = ir.Operation.create(
            "func.call",
            symbols[name].type.results,
            operands,
            {"callee": ir.FlatSymbolRefAttr.get(name)},
        )
        return call.results

    primitive = Primitive("transplanted")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: types)
    mlir.register_lowering(primitive, lower)
    return primitive.bind
