"""Asks the planner about each of a program's collectives, and chooses their codecs.

A decision depends on the settings and the machine, and on the program only through a `Collective`.
That is plain data, so the persistent cache can store it and ask again.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import (
    ALL_REDUCE,
    RAGGED_ALL_TO_ALL,
    REPLACEABLE,
    CollectiveSpec,
)
from jaxreduce._src.core.log import logger, warn_once
from jaxreduce._src.core.options import NO_CHOICE, Choice, Options
from jaxreduce._src.core.topology import DeviceGroup
from jaxreduce._src.numerics import codecs
from jaxreduce._src.passes import where
from jaxreduce._src.passes.hlo.late.padding import Padding
from jaxreduce._src.passes.hlo.measuring.session import Session
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.passes.where import Role, Transfer
from jaxreduce._src.planning import policy, selection
from jaxreduce._src.planning.kinds import Kind
from jaxreduce._src.planning.planner import Planner, for_platform
from jaxreduce._src.planning.plans import ONE_RANK, XLA_REQUESTED, Fallback, Launch, Native, Plan
from jaxreduce._src.planning.request import Form, Request
from jaxreduce._src.runtime import backends
from jaxreduce._src.runtime.measurements import Measurement

_KIB, _MIB = 1 << 10, 1 << 20
_COMBINED_BYTES = 30 * _MIB  # XLA combines sums up to this size
_LARGE_BYTES = _MIB  # a program with such a sum may have more, which XLA's flags pack or divide


class Operand(NamedTuple):
    shape: Sequence[int]
    dtype: str
    role: str  # the value of a Role
    source: str

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(self.shape), jnp.dtype(self.dtype))


class Collective(NamedTuple):
    operation: str  # the function of a CollectiveSpec
    groups: Sequence[Sequence[int]]  # of positions among the program's devices
    operands: Sequence[Operand]
    obstacle: str | None = None  # why the kernels might compute something else than XLA would

    @property
    def spec(self) -> CollectiveSpec:
        return next(spec for spec in REPLACEABLE if spec.function == self.operation)

    @property
    def is_ours(self) -> bool:
        return {operand.role for operand in self.operands} == {Role.OWN.value}

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Collective":
        operation, groups, operands, obstacle = fields
        return cls(operation, groups, [Operand(*x) for x in operands], obstacle)


# These launches replace a collective. If the first is XLA's, it stays. Between hosts, a later one
# can be XLA's too.
Decision = Sequence[Launch]


class Question(NamedTuple):
    """XLA would keep the whole collective, so what is compressed decides for the rest too."""

    request: Request
    options: Options
    choices: Sequence[Choice]  # these two are in the collective's order
    types: Sequence[Any]

    def answer(self, planner: Planner, measured: Measurement) -> Decision:
        """A launch for each codec, and for each dtype that is summed or encoded."""
        request, options, choices, xs = self
        whole = planner.plan(request, options, measured.microseconds)
        whole = dataclasses.replace(whole, why_unmeasured=measured.why_none)
        if isinstance(whole.selection, Fallback):
            return [dataclasses.replace(whole, codec=options.compression_of(request.spec))]
        batches: dict[Any, list[int]] = {}
        for i, (x, choice) in enumerate(zip(xs, choices, strict=True)):
            is_typed = request.spec.is_reduction or choice.compression or whole.steps
            batches.setdefault((bool(is_typed) and x.dtype, choice.compression), []).append(i)
        launches = []
        for (_, codec), batch in batches.items():
            launch, own = whole, options.compressing(request.spec, codec)
            part = dataclasses.replace(request, operands=[xs[i] for i in batch])
            if len(batches) > 1 and whole.steps:  # XLA can keep such a part
                launch = planner.plan(part, own, measured.microseconds)
            elif len(batches) > 1:
                launch = policy.plan_part(whole.native, part, planner.topology, own)
            reason = launch.codec_reason or "; ".join(
                dict.fromkeys(choices[i].reason for i in batch)
            )
            launches.append(
                dataclasses.replace(launch, operands=batch, codec_reason=reason or None)
            )
        return sorted(launches, key=lambda launch: isinstance(launch.selection, Fallback))


@dataclasses.dataclass(frozen=True)
class Decider:
    settings: Settings
    devices: Sequence[Any]  # the program's, in the order of its partitions
    obstacle: str | None = None  # why the kernels can't be put into this program
    paddings: Sequence[Padding] = ()  # the program's, if the codec is lossy
    session: Session | None = None  # without one, no measurement counts

    def decide(self, collectives: Sequence[Collective]) -> list[Decision]:
        """Also sets up the communicators that it needs, together with the other processes."""
        questions = [self.ask(collective) for collective in collectives]
        kinds = [self._kind_to_time(question) for question in questions]
        wanted = _by_importance(kinds)
        if any(k.example.spec is ALL_REDUCE and k.example.nbytes >= _LARGE_BYTES for k in wanted):
            wanted = [*dict.fromkeys(filter(None, [*wanted, self._kind_to_time(self._large_sum)]))]
        measured = self.session.measure(wanted) if self.session and wanted else {}
        informed = Planner(self.devices, trial=self.settings.trial)  # of any new faults
        xla_leads = selection.xla_won_most([found.microseconds for found in measured.values()])
        wary = dataclasses.replace(informed, xla_leads=xla_leads)
        decisions = []
        for collective, question, kind in zip(collectives, questions, kinds, strict=True):
            found = Measurement({})
            if kind:
                found = Measurement(
                    kind.estimate(measured[kind].microseconds), measured[kind].why_none
                )
            planner = wary if found.why_none else informed
            decisions.append(
                [question] if isinstance(question, Launch) else question.answer(planner, found)
            )
            self._report(collective, decisions[-1])
        return decisions

    def link_for_large_sums(self) -> str | None:
        """Which one our kernels would sum gradients over, as far as is known. None if XLA would."""
        if self.refusal:
            return None
        request, options, _, _ = self._large_sum
        measured = None
        if self.session and (kind := self._kind_to_time(self._large_sum)):
            measured = kind.estimate(self.session.assume(kind).microseconds)
        selected = Planner(self.devices).choose(request, options, measured).selection
        if isinstance(selected, Fallback):
            return None
        return "network" if selected.hierarchy else selected.link

    @property
    def _large_sum(self) -> Question:
        xs = [jax.ShapeDtypeStruct((_COMBINED_BYTES // 8,), jnp.float32)] * 2
        request = Request(ALL_REDUCE, (tuple(d.id for d in self.devices),), xs, replaces_xla=True)
        return Question(request, self.settings.options, (), ())

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self.devices)

    @functools.cached_property
    def sms(self) -> int:
        """Those of a rank's share of its GPU."""
        ranks, sms, _ = self._planner.topology.colocation(device.id for device in self.devices)
        return max(sms // ranks, 1)

    @functools.cached_property
    def refusal(self) -> Fallback | None:
        """Why none of the program's collectives can be ours."""
        if self.settings.options.requirements.must_be_xla:
            return XLA_REQUESTED
        if self.obstacle:
            return Fallback(self.obstacle, should_warn=True)
        loaded = for_platform(backends.platform_of(self.devices[0].client))
        return loaded if isinstance(loaded, Fallback) else None

    def ask(self, collective: Collective) -> Question | Launch:
        """A launch says why the planner need not be asked."""
        spec, options = collective.spec, self.settings.options
        if not (collective.operands or collective.obstacle) or len(collective.groups) == len(
            self.devices
        ):
            return Launch(ONE_RANK, options)
        if collective.is_ours:
            return Launch(Fallback(f"it is {Role.OWN.value}"), options)
        if collective.obstacle:
            codec = options.compression if spec.is_sum or self.settings.where else None
            codec = options.compression_of(spec) if spec.is_gather and not codec else codec
            return Launch(Fallback(collective.obstacle), options, codec=codec)
        groups = tuple(tuple(self.devices[i].id for i in group) for group in collective.groups)
        choices = self._choose_codecs(collective, groups)
        codec = next(filter(None, (choice.compression for choice in choices)), None)
        if self.refusal:
            return Launch(self.refusal, options, codec=codec)
        pairs = sorted(
            zip(collective.operands, choices, strict=True), key=lambda x: not x[1].compression
        )
        form: Form = "bulk" if spec is RAGGED_ALL_TO_ALL else "arrays"
        request = Request(spec, groups, [x.type for x, _ in pairs], form, replaces_xla=True)
        return Question(
            request,
            options.compressing(spec, codec),
            choices,
            [x.type for x in collective.operands],
        )

    def _kind_to_time(self, question: Question | Launch) -> Kind | None:
        if isinstance(question, Launch) or not self.session:
            return None
        return self._planner.kind_to_time(question.request, question.options)

    def _choose_codecs(self, collective: Collective, groups: Sequence[DeviceGroup]) -> list[Choice]:
        options, spec = self.settings.options, collective.spec
        is_forward = spec.is_gather and bool(options.forward_compression)
        compression = options.forward_compression if is_forward else options.compression
        if not (compression and spec.compresses):
            return [NO_CHOICE] * len(collective.operands)
        choices = []
        for operand in collective.operands:
            x, role = operand.type, Role(operand.role)
            size = packing.nbytes([x])
            transfer = Transfer(
                spec.function, x.shape, x.dtype, size, operand.source, role is Role.GRADIENT
            )
            values = x.size // len(groups[0]) if spec.operand_has_ranks else x.size
            if spec is RAGGED_ALL_TO_ALL:
                values //= x.shape[0]
            choice = where.choose(
                self.settings.where, compression, transfer, role, values, is_forward=is_forward
            )
            if (
                choice.compression
                and spec.is_exchange
                and values % (block := codecs.block_size(compression))
            ):
                choice = Choice(
                    None, f"not compressed: its parts are not multiples of {block} values"
                )
            choices.append(choice)

        # A small sum waits for its two trips and not for its bytes, so encoding only adds time.
        least = self._least_compressed_bytes(spec, groups)
        wanted = [
            x.type for x, c in zip(collective.operands, choices, strict=True) if c.compression
        ]
        if packing.nbytes(wanted) >= least:
            return [*map(self._unless_padded, collective.operands, choices)]
        skipped = Choice(None, f"not compressed: that would slow a call of under {least:,} bytes")
        return [skipped if choice.compression else choice for choice in choices]

    def _unless_padded(self, operand: Operand, choice: Choice) -> Choice:
        padding = next((p for p in self.paddings if p.may_be_in(operand.type.size)), None)
        if not (choice.compression and padding):
            return choice
        warn_once(
            f"jaxreduce leaves some transfers without compression={choice.compression!r}, because "
            f"{padding.reason}. The padding could spoil real values. {padding.advice}."
        )
        return Choice(None, f"not compressed: {padding.reason}")

    def _least_compressed_bytes(self, spec: CollectiveSpec, groups: Sequence[DeviceGroup]) -> int:
        """Of a rank's operands."""
        if self.refusal or (topology := self._planner.topology).obstacle:
            return _MIB
        if topology.spans_hosts(groups):
            return _MIB // spec.growth(len(groups[0]))
        crosses_pcie = topology.low_latency_grids and not topology.has_fast_links(groups)
        return 64 * _KIB if crosses_pcie else _MIB

    def _report(self, collective: Collective, launches: Decision) -> None:
        if not self.settings.trial:
            types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in collective.operands)
            logger.debug("%s of %s under enable: %s", collective.operation, types, Plan(launches))
        for launch in launches:
            part = collective
            if launches[1:]:
                part = collective._replace(operands=[part.operands[i] for i in launch.operands])
            if isinstance(fallback := launch.selection, Native):
                launch.accept()
            elif part.operands and not (fallback.is_noop or part.is_ours):
                self._warn(part, fallback, compresses=bool(launch.codec))

    def _warn(self, collective: Collective, fallback: Fallback, *, compresses: bool) -> None:
        """XLA's collective follows none of the options, so the user has to hear of that."""
        spec, options = collective.spec, self.settings.options
        has_floats = any(jnp.issubdtype(x.type.dtype, jnp.inexact) for x in collective.operands)
        if spec.is_reduction and not (spec.is_sum and has_floats):
            return  # it is exact in any order
        options = options.lenient() if spec.is_exchange else options
        Launch(fallback, options).accept()
        if (spec.compresses and compresses) or (spec.is_sum and options.requirements.ordered):
            kind = "a sum" if spec.is_sum else "a gather" if spec.is_gather else "an exchange"
            warn_once(
                f"jaxreduce leaves {kind} to XLA, without {options.given()}, "
                f"because {fallback.reason}."
            )


def _by_importance(kinds: Sequence[Kind | None]) -> list[Kind]:
    sizes = collections.Counter[Kind]()
    for kind in filter(None, kinds):
        sizes[kind] += max(kind.example.whole_bytes, _MIB)  # a smaller call takes about as long
    return [kind for kind, _ in sizes.most_common()]
