"""What the programs that time and check a kind of call have in common."""

import abc
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreduce._src import compiler_compat
from jaxreduce._src.passes.hlo import settings
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.planning.request import Request

AXIS, _SPEC = "devices", P("devices")


class Programs(abc.ABC):
    """`flags` are the compiler options of the program that has the real call."""

    calls: int  # in a chain
    # XLA autotunes a matmul once, unless compilations meet it at the same time. So they take turns.
    shares_matmuls = False

    def __init__(self, devices: Sequence[Any], flags: Mapping[str, Any]) -> None:
        self._mesh = Mesh(np.array(devices), (AXIS,))
        # Processes that share XLA's autotuning wait for each other, by a key that covers the pass's
        # token. Programs that compile side by side get their tokens in any order.
        self._flags = {**flags, "xla_gpu_shard_autotuning": False}

    @abc.abstractmethod
    def compile_fill(self) -> Any:
        """From a seed to the operands."""

    @abc.abstractmethod
    def compile_check(self) -> Any:
        """From that seed and the results, to whether each device's are right."""

    @abc.abstractmethod
    def compile_chain(self, contender: Any, /) -> Any:
        """From the operands to the results, in many calls. XLA runs them if not `contender`.

        It also returns a few values, which are NaN only if a kernel has given up.
        """

    def seed(self, number: int) -> jax.Array:
        seeds = np.full(self._mesh.size, number, np.uint32)
        return jax.make_array_from_callback(seeds.shape, self._seed.sharding, seeds.__getitem__)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Whatever the user has set for all threads. The long chain of sums may overflow."""
        with (
            jax.set_mesh(self._mesh),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            yield

    @property
    def _seed(self) -> jax.ShapeDtypeStruct:
        return self._on_each(jax.ShapeDtypeStruct((1,), np.uint32))

    def _on_each(self, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """The type of an array that gives each device one like `x`."""
        shape = (self._mesh.size * x.shape[0], *x.shape[1:])
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(self._mesh, _SPEC))

    def _compile(
        self, function: Any, *types: Any, chosen: Settings | None = None, **flags: Any
    ) -> Any:
        mapped = jax.shard_map(
            function, mesh=self._mesh, in_specs=_SPEC, out_specs=_SPEC, check_vma=False
        )
        with self.in_use(), settings.in_this_thread(chosen):
            return jax.jit(mapped).lower(*types).compile({**self._flags, **flags})


class GroupPrograms(Programs):
    """For a call among the request's groups."""

    def __init__(self, request: Request, devices: Sequence[Any], flags: Mapping[str, Any]) -> None:
        super().__init__(devices, flags)
        self._request = request
        # The devices keep the program's order, because XLA supports no other on GPUs.
        position = {device.id: i for i, device in enumerate(devices)}
        self._groups = [[position[id] for id in group] for group in request.groups]

    def _rank(self) -> jax.Array:
        ranks = np.argsort(np.ravel(self._groups)) % self._request.ranks
        return jnp.asarray(ranks, np.int32)[lax.axis_index(AXIS)]


def module_of(compiled: Any) -> Module:
    return Module(compiler_compat.serialized_hlo(compiled.runtime_executable()))


def small_integers(x: jax.ShapeDtypeStruct, seed: jax.Array) -> jax.Array:
    """Their sums are exact in any order."""
    start = seed * np.uint32(0x632BE5AB)
    bits = (start + jnp.arange(x.size, dtype=np.uint32)) * np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    return ((bits >> 28).astype(np.int32) - 8).astype(x.dtype).reshape(x.shape)
