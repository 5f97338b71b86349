"""A gather that reads a slice of stacked weights, and a scatter that stores one of their gradient.

XLA gives each a kernel of its own, which may also cast between float32 and the type that travels.
Ours can do that kernel's work.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreduce._src.core.collectives import ALL_GATHER, REDUCE_SCATTER
from jaxreduce._src.core.constants import VECTOR_BYTES
from jaxreduce._src.passes.hlo.ir import indices, schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.ir.uses import Uses
from jaxreduce._src.passes.hlo.late.finding import Site
from jaxreduce._src.passes.hlo.schedule import ordering, work
from jaxreduce._src.planning.plans import Launch

LEAST_VALUES = 1 << 19  # of the whole array; each then gets a launch of its own


class _Place(NamedTuple):
    """As in cpp/gpu/fused/sliced.h."""

    run: int
    slices: int = 1
    counter: Message | None = None
    first: int = 0
    step: int = 0


@dataclasses.dataclass(frozen=True)
class Part:
    """The call for one of a collective's arrays."""

    operands: Sequence[Message]
    result: Message  # its shape
    place: _Place
    replaced: Sequence[Message]  # XLA's kernel, and what leads from it to the collective

    @property
    def attributes(self) -> dict[str, Any]:
        run, slices, _, first, step = self.place
        numbers = {"run": run, "first": first, "step": step}
        return {"slices": np.int32(slices), **{k: np.int64(x) for k, x in numbers.items()}}


class Slicer:
    """For one computation, as XLA has scheduled it."""

    def __init__(self, computation: Computation) -> None:
        self._computation, self._uses = computation, Uses(computation)
        self._dones = work.dones_by_start(computation)

    def find(self, site: Site, launches: Sequence[Launch]) -> list[Part]:
        """One for each operand, or none at all."""
        kernel = launches[0].native.kernel
        is_plain = len(launches) == 1 and not launches[0].codec
        if not (
            is_plain
            and kernel
            and kernel.algorithm == "two_shot"
            and kernel.protocol != "low_latency"
        ):
            return []
        if not (
            find := {ALL_GATHER: self._of_gather, REDUCE_SCATTER: self._of_scatter}.get(site.spec)
        ):
            return []
        wholes = site.results if site.spec.is_gather else [x.shape for x in site.operands]
        if any(
            x.element_type not in schema.HALVES or shapes.size(x) < LEAST_VALUES for x in wholes
        ):
            return []
        parts = [part for i in range(len(wholes)) if (part := find(site, i))]
        return parts if len(parts) == len(wholes) else []

    def absorb(self, site: Site, parts: Sequence[Part]) -> dict[int, list[Message]]:
        """Gives the start and the done the parts' types. Returns the edits around them."""
        start, done = site.instruction, self._dones[site.instruction.id]
        operands = [*{x.id: x for part in parts for x in part.operands}.values()]
        start.operand_ids[:] = [x.id for x in operands]
        start.shape.tuple_shapes[0].CopyFrom(shapes.as_tuple([x.shape for x in operands]))
        edits: dict[int, list[Message]] = {x.id: [] for part in parts for x in part.replaced}
        if site.spec.is_gather:
            return edits

        is_tuple, results = done.shape.element_type == schema.TUPLE, [x.result for x in parts]
        for shape in (start.shape.tuple_shapes[1], done.shape):
            shape.CopyFrom(shapes.as_tuple(results) if is_tuple else results[0])
        for i, part in enumerate(parts):
            array, update, made = part.operands[-1], part.replaced[-1], self._computation.make
            position = start.operand_ids[:].index(array.id)
            start.output_operand_aliasing.add(
                output_shape_index=[1, *[i] * is_tuple], operand_index=position
            )
            element = [
                made("get-tuple-element", part.result, operand_ids=[done.id], tuple_index=i)
            ] * is_tuple
            renamed = made("bitcast", update.shape, operand_ids=[[done, *element][-1].id])
            renamed.id, edits[update.id] = update.id, [*element, renamed]
        # These only name parts of the loop's state. The first place of each in the order counts.
        return edits | {start.id: [*(x for x in operands if self._is_later(x, start)), start]}

    def _of_gather(self, site: Site, i: int) -> Part | None:
        path = self._uses.path_to(site.operands[i], ("bitcast",))
        if path[0].opcode != "fusion" or not all(map(self._uses.only_user, path)):
            return None
        kernel, done = path[0], self._dones[site.instruction.id]
        (body,) = self._computation.module.callees(kernel)
        inner = Uses(body).path_to(body.root, ("bitcast", "convert", "dynamic-slice"))
        cuts = [x for x in inner if x.opcode == "dynamic-slice"]
        if not _only_moves(inner, inner[0], inner[-1]) or len(cuts) > 1:
            return None
        place = (
            self._place(kernel, body, cuts[0], cuts[0].shape, 1)
            if cuts
            else _Place(shapes.size(kernel.shape))
        )
        meanwhile = self._uses.instructions[
            self._uses.position[kernel.id] + 1 : self._uses.position[done.id]
        ]
        own = {x.id for x in (*path, site.instruction)}
        if not place or any(kernel.id in self._before[x.id] for x in meanwhile if x.id not in own):
            return None  # the call would read the array or the index after that has overwritten it
        if not cuts and kernel.shape.element_type == inner[0].shape.element_type:
            return None
        array = self._computation.operands(kernel)[inner[0].parameter_number]
        return _checked(Part([array, *filter(None, [place.counter])], site.results[i], place, path))

    def _of_scatter(self, site: Site, i: int) -> Part | None:
        """Only into a part of a loop's state that nothing else touches in this turn."""
        uses, start = self._uses, site.instruction
        path = self._users_of_result(self._dones[start.id], i)
        if not path or (kernel := path[-1]).opcode != "fusion" or kernel.control_predecessor_ids:
            return None
        (body,) = self._computation.module.callees(kernel)
        within, given = Uses(body), self._computation.operands(kernel)
        update = within.path_to(body.root, ("bitcast",))[0]
        if update.opcode != "dynamic-update-slice":
            return None
        target, values = body.operands(update)[:2]
        source, inner = (
            within.path_to(target, ("bitcast",)),
            within.path_to(values, ("bitcast", "convert")),
        )
        if not (_only_moves(source, source[0], target) and _only_moves(inner, values, inner[0])):
            return None
        array, total = given[source[0].parameter_number], given[inner[0].parameter_number]
        is_own = (
            uses.only_user(array) is kernel
            and (following := uses.carried(array))
            and uses.path_to(following, ("bitcast",))[0] is kernel
        )
        place = self._place(kernel, body, update, values.shape, 2)
        if not (is_own and place and place.counter and array.shape.element_type == schema.F32):
            return None
        if total.id != [self._dones[start.id], *path][-2].id or (
            self._is_later(place.counter, start) and not uses.carried(place.counter)
        ):
            return None
        return _checked(Part([site.operands[i], place.counter, array], array.shape, place, path))

    def _users_of_result(self, done: Message, i: int) -> list[Message]:
        """Up to the first that computes. Each is the only user of the one before."""
        path, users = [done], self._uses.users[done.id]
        if done.shape.element_type == schema.TUPLE:
            path = [x for x in users if x.opcode != "get-tuple-element" or x.tuple_index == i]
            if len(path) != 1 or done is self._computation.root:
                return []
        while path[-1] is done or path[-1].opcode in work.FREE:
            if not (user := self._uses.only_user(path[-1])):
                return []
            path.append(user)
        return [x for x in path if x is not done]

    def _place(
        self, kernel: Message, body: Computation, step: Message, taken: Message, skipped: int
    ) -> _Place | None:
        """Of a slice of the first operand of `step`, whose starts follow its `skipped` operands."""
        operands = body.operands(step)
        lengths = operands[0].shape.dimensions
        cut = [d for d, length in enumerate(lengths) if taken.dimensions[d] != length]
        is_in_order = all(map(shapes.is_row_major, (operands[0].shape, taken, step.shape)))
        if len(cut) != 1 or taken.dimensions[cut[0]] != 1 or not is_in_order:
            return None
        if not (linear := indices.of_a_parameter(body, operands[skipped + cut[0]])):
            return None
        index = self._computation.operands(kernel)[linear[0]]
        return _Place(math.prod(lengths[cut[0] + 1 :]), lengths[cut[0]], index, *linear[1:])

    def _is_later(self, x: Message, than: Message) -> bool:
        return self._uses.position[x.id] > self._uses.position[than.id]

    @functools.cached_property
    def _before(self) -> ordering.Predecessors:
        return ordering.predecessors(self._computation)


def _only_moves(path: Sequence[Message], wide: Message, narrow: Message) -> bool:
    """Whether it takes a parameter's values in their order in memory, with at most one cast."""
    types = wide.shape.element_type, narrow.shape.element_type
    casts = [x for x in path if x.opcode == "convert"]
    return (
        path[0].opcode == "parameter"
        and not any(shapes.why_not_plain(x.shape) for x in path)
        and (types[0] == schema.F32 if casts else True)
        and len(casts) == (types[0] != types[1])
        and all(
            shapes.is_row_major(x.shape) and shapes.is_row_major(y.shape)
            for x, y in itertools.pairwise(path)
            if y.opcode != "bitcast"
        )
    )


def _checked(part: Part) -> Part | None:
    vectors, rest = divmod(2 * part.place.run, VECTOR_BYTES)
    return part if vectors > 1 and not rest else None
