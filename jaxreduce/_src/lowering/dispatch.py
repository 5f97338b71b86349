"""Plans a collective's launches, and emits each with the implementation that it was given."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxreduce._src.core import packing, primitives, programs
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import hierarchical, native, partitioning, requests, xla_fallback
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning import traffic, wire_formats
from jaxreduce._src.planning.plans import ONE_RANK, Fallback, Launch, Plan
from jaxreduce._src.planning.request import Form
from jaxreduce._src.runtime import tuning


@dataclasses.dataclass(frozen=True)
class Dispatcher:
    """The `plan` and `lower` rules of a collective's primitive.

    Attributes:
      fallback: the collective in plain JAX, from the operands, the groups and the options.
      keywords: the parameters of the primitive that every implementation also gets.
    """

    spec: CollectiveSpec
    fallback: Callable[..., Arrays]
    keywords: tuple[str, ...] = ()

    def plan(
        self,
        context: LoweringContext,
        xs: Sequence[Any],
        *,
        groups: ReplicaGroups,
        options: Options,
        **_: Any,
    ) -> Plan:
        if groups.sizes == {1}:
            return Plan([Launch(ONE_RANK, options, range(len(xs)))])
        call = _Call(self.spec, context, groups, options)
        return Plan(list(call.launches([primitives.data_type(x) for x in xs])))

    def plan_fused(
        self,
        context: LoweringContext,
        x: Any,
        form: Form,
        why_not: Callable[[], str | None],
        *,
        operands: int,
        apart: Any = None,
        **params: Any,
    ) -> Plan:
        """For an operation whose kernel does this collective's work on `x`, and more.

        `why_not` gives the operation's own obstacle, if its devices have kernels. Without that
        kernel, the collective runs on `apart`, or else on `x`.
        """
        groups, options = params["groups"], params["options"]
        launch = requests.for_collective(context, self.spec, groups, options, [x], form)
        reason = launch.selection.reason if isinstance(launch.selection, Fallback) else why_not()
        launches = (
            self.plan(context, [x if apart is None else apart], **params).launches
            if reason
            else [launch]
        )
        return Plan(launches, reason, shown=range(operands))

    def lower(
        self,
        context: LoweringContext,
        plan: Plan,
        xs: Arrays,
        *,
        groups: ReplicaGroups,
        options: Options,
        **params: Any,
    ) -> Arrays:
        if groups.sizes == {1}:
            return [x.reshape(self.spec.result_shape(x.shape, 1)) for x in xs]
        call = _Call(self.spec, context, groups, options)
        keywords = {name: params[name] for name in self.keywords}
        return primitives.on_key_data(lambda ys: self._lower(call, plan, ys, keywords), xs)

    def _lower(self, call: "_Call", plan: Plan, xs: Arrays, keywords: dict[str, Any]) -> Arrays:
        spec, mesh = self.spec, call.context.mesh
        static = all(isinstance(x.size, int) for x in xs)
        if call.is_spelled_out and not static:
            given = call.options.given()
            raise ValueError(f"jaxreduce: {given} needs static shapes, not symbolic ones.")
        if not (call.runs_on_shards and static):
            return self._emit(call, plan.launches, xs, keywords)

        is_native = any([launch.accept() for launch in plan.launches])  # noqa: C419 (accept all)
        reshapes = spec.operand_has_ranks or spec.result_has_ranks
        if not (is_native or reshapes or call.is_spelled_out):
            return self._emit(call, plan.launches, xs, keywords)  # XLA partitions its own call

        requests.set_up_for_every_size(call.context, spec, call.groups, call.options)
        numbers = programs.call_numbers()

        @jax.named_scope(programs.OWN_SCOPE)
        def on_shards(shards: Arrays) -> Arrays:  # their sizes are known only now
            return self._emit(call, list(call.launches(shards)), shards, keywords, numbers)

        assert isinstance(mesh, Mesh)
        with partitioning.described_as(spec, call.groups, keywords, plan, tuning.checksum()):
            return partitioning.map_shards(
                on_shards,
                xs,
                mesh,
                blank_result=call.blank_result,
                rank_dimensions=(spec.operand_has_ranks, spec.result_has_ranks),
                mixes_positions=call.is_lossy,
            )

    def _emit(
        self,
        call: "_Call",
        launches: Sequence[Launch],
        xs: Arrays,
        keywords: dict[str, Any],
        numbers: Iterator[int] | None = None,
    ) -> Arrays:
        """`numbers` are for calls that XLA asks for after the program's others were numbered."""
        results: list[Any] = [None if x.size else call.blank_result(x) for x in xs]
        for launch in launches:
            indices = [i for i in launch.operands if results[i] is None]
            operands = [xs[i] for i in indices]
            origin = call.context.origin, [x.shape for x in operands], numbers and next(numbers)
            if not (selected := launch.accept()):
                ys = self.fallback(operands, call.groups, launch.options, **keywords)
            elif selected.hierarchy:
                ys = hierarchical.emit(self.spec, operands, launch, call.groups, origin, **keywords)
            else:
                ys = native.emit(self.spec, operands, launch, origin, **keywords)
            for i, y in zip(indices, ys, strict=True):
                results[i] = y
        return results


@dataclasses.dataclass(frozen=True)
class _Call:
    """One call of a collective, without its operands."""

    spec: CollectiveSpec
    context: LoweringContext
    groups: ReplicaGroups
    options: Options

    @property
    def is_lossy(self) -> bool:
        return bool(codecs.lossy(self.options.compression_of(self.spec)))

    @property
    def is_spelled_out(self) -> bool:
        """Whether the options rule out `lax`'s own collective."""
        return self.is_lossy or (self.spec.is_sum and self.options.requirements.ordered)

    @property
    def runs_on_shards(self) -> bool:
        return bool(self.context.automatic_axes) and isinstance(self.context.mesh, Mesh)

    def blank_result(self, x: jax.Array) -> jax.Array:
        return jnp.zeros(self.spec.result_shape(x.shape, max(self.groups.sizes)), x.dtype)

    def launches(self, xs: Sequence[Any]) -> Iterator[Launch]:
        unsupported: dict[Fallback, list[int]] = {}
        supported = []
        for i, x in enumerate(xs):
            if fallback := requests.check_operand(x, self.spec):
                unsupported.setdefault(fallback, []).append(i)
            elif x.size:
                supported.append(i)
        for fallback, operands in unsupported.items():
            yield from self._xla_launches(Launch(fallback, self.options), xs, operands)

        growth = self.spec.growth(max(self.groups.sizes))
        for bucket in packing.buckets([xs[i] for i in supported], growth):
            operands = [supported[i] for i in bucket]
            launch = requests.for_collective(
                *(self.context, self.spec, self.groups, self.options),
                [xs[i] for i in operands],
                native.form_of(self.spec, self.options),
            )
            if isinstance(launch.selection, Fallback):
                yield from self._xla_launches(launch, xs, operands)
            else:
                yield dataclasses.replace(launch, operands=operands)

    def _xla_launches(
        self, launch: Launch, xs: Sequence[Any], operands: list[int]
    ) -> Iterator[Launch]:
        """The fallback picks an algorithm for each operand."""
        whole = self.runs_on_shards or not self.context.automatic_axes
        by_algorithm: dict[str | None, list[int]] = {}
        for i in operands:
            algorithm = None
            if isinstance(xs[i].size, int):
                algorithm = xla_fallback.algorithm(
                    self.spec, xs[i], self.groups, self.options, whole=whole
                )
            by_algorithm.setdefault(algorithm, []).append(i)
        codec, reason = wire_formats.for_xla(self.spec, self.options)
        for algorithm, some in by_algorithm.items():
            types, ranks = [xs[i] for i in some], max(self.groups.sizes)
            sent = traffic.bytes_sent(self.spec, types, ranks, algorithm, codec)
            yield dataclasses.replace(
                launch,
                operands=some,
                algorithm=algorithm,
                codec=codec,
                bytes_sent=sent,
                codec_reason=reason,
            )
