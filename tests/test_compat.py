"""The contract with JAX's internals. When JAX changes them, this file fails first."""

import argparse
import inspect
import subprocess
import sys

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from harness import make_mesh, normal, on_ranks
from jax import lax
from jax._src import compiler
from jax._src.sharding_impls import GSPMDSharding
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from swapping import equations

import jaxreduce as jr
from jaxreduce._src import compat, compiler_compat
from jaxreduce._src.core.collectives import COLLECTIVES


def use_everything():
    """Through the public functions where they can, and directly where they cannot."""
    compat.raise_deferred_error()
    clients = []
    compat.on_every_backend(clients.append)
    assert jax.devices()[0].client in clients
    compat.wait_after_launching(lambda _: False)
    assert compat.distributed_store() is None
    assert compat.under_jit(jax.jit(jnp.sin), lambda _: jnp.cos)(0.0) == 1

    def loss(x):
        total = lax.psum(x, "i") + jr.all_gather(x, "i", to="invarying").sum(0)
        return jr.psum(jr.quantize_fp8(total)[1] * total, "i").sum()

    for check_vma in (True, False):
        step = jax.jit(on_ranks(jax.grad(jr.swap_psum(loss)), make_mesh(i=2), check_vma))
        assert {row.source.partition(":")[0] for row in jr.explain(step, normal((2, 8)))} == {
            "test_compat.py"
        }
        assert "jaxreduce_all_reduce" in step.lower(normal((2, 8))).as_text()
    assert "jaxreduce_quantize_fp8" in jax.jit(jr.quantize_fp8).lower(normal(8)).as_text()

    def keep_gradient(holder, x):
        holder.gradient = jax.grad(lambda y: lax.psum(jnp.sin(y), "i").sum())(x)
        return holder.gradient

    swapped = jr.swap_psum(keep_gradient, compression="q8")
    step = on_ranks(lambda x: swapped(argparse.Namespace(), x), make_mesh(i=2), check_vma=False)
    assert jr.explain(step, normal((2, 64)))[0].reason == "compressed: it is a gradient"
    assert compat.under_pmap(jax.pmap(jnp.sin), lambda _: jnp.cos)(jnp.zeros(1)) == 1
    assert issubclass(compat.nan_error(), Exception)

    mesh = make_mesh(i=2, j=2)
    sharding = NamedSharding(mesh, P("i", "j"))._to_xla_hlo_sharding(2)
    chosen = GSPMDSharding(tuple(mesh.devices.flat), sharding)  # what XLA's partitioner passes
    assert compat.tiles(compat.select_dimensions(chosen, 2, [None, None, 1]), 3) == [1, 1, 2]
    with jax.set_mesh(mesh):
        specs = {"in_specs": P("i"), "out_specs": P(), "axis_names": {"i"}}
        reduce = jax.jit(jax.shard_map(lambda x: jr.psum(x, "i"), **specs))
        # Comparing on the devices would take one of XLA's collectives.
        assert (jax.device_get(reduce(jax.device_put(jnp.ones((2, 8)), P("i", "j")))) == 2).all()


def test_every_function_of_compat_works():
    at_import = {"deferring_errors", "accept_unreduced_operands"}
    compiler_compat.install_hooks()
    functions = dict(inspect.getmembers(compat, inspect.isfunction))
    called = set()

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_filename == compat.__file__:
            called.add(frame.f_code.co_name)

    sys.setprofile(record)
    try:
        use_everything()
    finally:
        sys.setprofile(None)
    ours = {name for name, f in functions.items() if f.__module__ == compat.__name__}
    assert {name for name in ours - called if name[0] != "_"} == at_import


def test_the_hooks_in_the_compiler_follow_enable():
    """tests/passes/hlo/test_enable_caches.py covers those in the persistent cache."""
    lowered = jax.jit(on_ranks(lambda x: lax.psum(x, "i"), make_mesh(i=2))).lower(normal((2, 8)))
    with jr.enable():
        assert jr.explain(lowered.compile()).share == 1
    assert jr.explain(lowered.compile()).share == 0

    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=2)
    for name in ("one", "two"):
        compiler_compat.disable_xla_pass(options, name)
    assert options.executable_build_options.debug_options.xla_disable_hlo_passes == "one,two"


def test_a_function_that_lost_a_parameter_is_not_hooked(monkeypatch):
    def compile(backend, computation, compile_options):
        pass

    compiler_compat.install_hooks()
    monkeypatch.setattr(compiler, "compile_or_get_cached", compile)
    monkeypatch.setattr(compat, "_import_errors", [])
    compiler_compat.around_compiling(None)
    with pytest.raises(RuntimeError, match=f"jax {jax.__version__}.*executable_devices"):
        jr.enable()
    assert compiler.compile_or_get_cached is compile


def test_the_derivative_rules_are_where_the_swap_looks():
    @jax.custom_vjp
    def reverse(x):
        return x * 2

    reverse.defvjp(lambda x: (x * 2, None), lambda _, ct: (ct,))
    rematerialized = jax.custom_vjp(lambda x: x * 2)
    rematerialized.defvjp(lambda x: (x * 2, x), lambda _, ct: (ct,), optimize_remat=True)

    def function(x):
        linear = jax.custom_derivatives.linear_call(lambda _, y: y, lambda _, y: y, (), x)
        tangent = jax.jvp(reverse, (x,), (x,))[1]
        return jax.nn.relu(x), reverse(x), linear, tangent, jax.vjp(rematerialized, x)[0]

    found = {eqn.primitive.name: eqn for eqn in equations(jax.make_jaxpr(function)(1.0).jaxpr)}
    for table in (compat.RULE_THUNKS, compat.RULE_FUNCTIONS):
        for primitive, parameter in table.items():
            assert parameter in found[primitive].params


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("spec", COLLECTIVES, ids=repr)
def test_laxs_primitives_have_the_names_that_the_swap_looks_for(spec, check_vma):
    def call(x):
        return getattr(lax, spec.function)(x, axis_name="i", **spec.example_arguments(2))

    jaxpr = jax.make_jaxpr(on_ranks(call, make_mesh(i=2), check_vma))(normal((2, 4, 4)))
    assert {eqn.primitive.name for eqn in equations(jaxpr.jaxpr)} & set(spec.lax_primitives)


def test_a_renamed_rule_parameter_is_an_error(monkeypatch):
    monkeypatch.setitem(compat.RULE_THUNKS, "custom_jvp_call", "another_name")
    step = on_ranks(jr.swap_psum(lambda x: lax.psum(jax.nn.relu(x), "i")), make_mesh(i=2))
    with pytest.raises(RuntimeError, match=f"jax {jax.__version__}.*another_name"):
        jax.make_jaxpr(step)(normal((2, 4)))


@pytest.mark.slow
def test_a_change_in_jax_breaks_only_the_calls_that_need_it():
    make_mesh(i=2)
    code = """if True:
        import sys
        import jax
        from jax._src.interpreters import pxla
        from jax.interpreters import ad

        def functions():
            modules = [m for name, m in sys.modules.items() if name.startswith("jax._src.")]
            classes = [pxla.MeshComputation, pxla.ExecuteReplicated]
            return {(x, k): f for x in modules + classes for k, f in vars(x).items() if callable(f)}

        jax.config.update("jax_num_cpu_devices", 2)
        before, ad.deflinear2 = functions(), lambda one_parameter: None
        import jaxreduce as jr
        from jaxreduce._src import compat

        store, compat.distributed_store = compat.distributed_store, lambda: 1 / 0  # for the start
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
        compat.distributed_store = store

        def reduce(api):
            specs = dict(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
            return jax.jit(jax.shard_map(lambda x: api.psum(x, "i"), **specs))

        x = jax.numpy.ones(2, "float32")
        reduce(jax.lax).lower(x).compile()
        print([k for (x, k), f in before.items() if vars(x)[k] is not f])
        try:
            reduce(jr)(x)
        except RuntimeError as error:
            print(error)
        compat._import_errors.clear()
        print(reduce(jr)(x), "jaxreduce_" in reduce(jr).lower(x).as_text())
    """
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    replaced, error, total = result.stdout.splitlines()
    assert replaced == "['_init_backend']" or jax.__version_info__ < (0, 12, 1)
    assert total == "[2.] True"
    assert f"with jax {jax.__version__}" in error


@pytest.mark.parametrize(
    "program",
    [
        lambda x: jr.psum(x, "i"),
        lambda x: jr.swap_psum(lambda y: lax.psum(y, "i"))(x),
        lambda x: jr.quantize_fp8(x)[1],
        lambda x: jr.async_input_matmul(x, x, jnp.ones(1, jnp.uint32)),
    ],
    ids=["collective", "swap", "fused", "async"],
)
def test_each_kind_of_call_installs_the_hooks(program, monkeypatch):
    compiler_compat.install_hooks()
    installed = []
    monkeypatch.setattr(compiler_compat, "_pending", [lambda: installed.append(True)])
    jax.clear_caches()
    jax.make_jaxpr(on_ranks(program, make_mesh(i=2), check_vma=False))(normal((2, 8, 8)))
    assert installed


def test_a_hook_passes_on_the_parameters_that_it_does_not_know():
    owner = argparse.Namespace(f=lambda new, x, /, *rest, y=3, **more: (new, x, rest, y, more))
    compiler_compat._wrap(owner, "f", lambda go_on, x, y: go_on(x=x + y), "x", "y")
    assert owner.f(0, 1, 2, z=4) == (0, 4, (2,), 3, {"z": 4})


def test_xla_flags_are_read_by_name_from_the_variable_or_its_file(tmp_path, monkeypatch):
    file, flags = tmp_path / "flags", "--a=1 --b='x y'\n--a_too --a=false"
    file.write_text(flags)
    for value in (flags, str(file)):
        monkeypatch.setenv("XLA_FLAGS", value)
        assert compiler_compat.xla_flags() == {"a": "false", "b": "x y", "a_too": "true"}
