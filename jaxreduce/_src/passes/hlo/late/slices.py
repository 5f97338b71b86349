"""A gather that reads a slice of stacked weights, and a scatter that stores one of their gradient.

XLA gives each a kernel of its own for that. Ours can do that kernel's work, but at another time.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreduce._src.core.collectives import ALL_GATHER, REDUCE_SCATTER
from jaxreduce._src.core.constants import RUN_MULTIPLE
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.ir.uses import Uses
from jaxreduce._src.passes.hlo.late import copies
from jaxreduce._src.passes.hlo.late.finding import Site
from jaxreduce._src.passes.hlo.schedule import ordering, work
from jaxreduce._src.planning.plans import Launch

_LEAST_VALUES = 1 << 19  # of the whole array; each then gets a launch of its own


@dataclasses.dataclass(frozen=True)
class Part:
    """The call for one of a collective's arrays."""

    operands: Sequence[Message]
    result: Message  # its shape
    slice: copies.Slice
    replaced: Sequence[Message]  # XLA's kernel and what joins it to the collective, in order
    instead: Sequence[Message] = ()  # what runs in that kernel's place

    @property
    def attributes(self) -> dict[str, Any]:
        numbers = {name: np.int64(getattr(self.slice, name)) for name in ("run", "first", "step")}
        return {"slices": np.int32(self.slice.slices), **numbers}


class Slicer:
    """For one computation, as XLA has scheduled it."""

    def __init__(self, computation: Computation) -> None:
        self._computation, self._uses = computation, Uses(computation)
        self._dones = work.dones_by_start(computation)

    def find(self, site: Site, launches: Sequence[Launch]) -> list[Part]:
        """One for each operand, or none at all."""
        if site.spec not in (ALL_GATHER, REDUCE_SCATTER) or not _is_plain_and_large(site, launches):
            return []
        find = self._of_gather if site.spec.is_gather else self._of_scatter
        parts = [find(site, i) for i in range(len(site.results))]
        usable = [x for x in parts if x and x.slice.run % RUN_MULTIPLE == 0]
        return usable if len(usable) == len(parts) else []

    def absorb(self, site: Site, parts: Sequence[Part]) -> dict[int, list[Message]]:
        """Gives the start and the done the parts' types. Returns the edits around them."""
        start = site.instruction
        operands = [*{x.id: x for part in parts for x in part.operands}.values()]
        start.operand_ids[:] = [x.id for x in operands]
        start.shape.tuple_shapes[0].CopyFrom(shapes.as_tuple([x.shape for x in operands]))
        edits: dict[int, list[Message]] = {x.id: [] for part in parts for x in part.replaced}
        edits |= {part.replaced[0].id: [*part.instead] for part in parts}
        # Of the places that an instruction has in the new order, the first counts.
        edits[start.id] = [*(y for x in operands for y in self._missing_before(x, start)), start]
        return edits if site.spec.is_gather else edits | self._update_in_place(start, parts)

    def _update_in_place(self, start: Message, parts: Sequence[Part]) -> dict[int, list[Message]]:
        done, make, edits = self._dones[start.id], self._computation.make, {}
        is_tuple, results = done.shape.element_type == schema.TUPLE, [x.result for x in parts]
        for shape in (start.shape.tuple_shapes[1], done.shape):
            shape.CopyFrom(shapes.as_tuple(results) if is_tuple else results[0])
        for i, part in enumerate(parts):
            array, update = start.operand_ids[:].index(part.operands[-1].id), part.replaced[-1]
            start.output_operand_aliasing.add(
                output_shape_index=[1, *[i] * is_tuple], operand_index=array
            )
            steps = [done]
            if is_tuple:
                steps += [
                    make("get-tuple-element", part.result, operand_ids=[done.id], tuple_index=i)
                ]
            steps += [make("bitcast", update.shape, operand_ids=[steps[-1].id])]
            steps[-1].id, edits[update.id] = update.id, steps[1:]
        return edits

    def _of_gather(self, site: Site, i: int) -> Part | None:
        path = self._uses.path_to(site.operands[i], ("bitcast", "async-done"))
        if not (body := self._body_of(path[0])) or not all(map(self._uses.only_user, path)):
            return None
        if not (found := copies.read_by(body)) or not _has_one_type([body.root, site.operands[i]]):
            return None
        given = self._computation.operands(path[0])
        array, *counter = (given[x] for x in (found.array, found.counter) if x is not None)
        if not self._is_overwritten(path, site.instruction):
            return Part([array, *counter], site.results[i], found, path)
        if self._uses.carried(array) is not array:
            return None
        kept = [self._copy(x) for x in counter]  # the loop never changes the array
        return Part([array, *kept], site.results[i], found, path, kept)

    def _is_overwritten(self, path: Sequence[Message], start: Message) -> bool:
        """Whether anything has to follow that kernel, and comes before the gather has ended."""
        place, own = self._uses.position, {x.id for x in path}
        meanwhile = self._uses.instructions[place[path[0].id] : place[self._dones[start.id].id]]
        return any(own & self._before[x.id] for x in meanwhile if x.id not in (*own, start.id))

    def _of_scatter(self, site: Site, i: int) -> Part | None:
        done = self._dones[site.instruction.id]
        path = self._users_of_result(done, i)
        body = self._body_of(path[-1]) if path and path[-1].opcode == "fusion" else None
        if not (written := body and copies.written_by(body)):
            return None
        found, given = written[0], self._computation.operands(kernel := path[-1])
        assert found.counter is not None
        array, counter = given[found.array], self._available(given[found.counter], site.instruction)
        if (
            given[written[1]] is not [done, *path][-2]
            or not counter
            or not self._is_own(array, kernel)
        ):
            return None
        if not _has_one_type([given[written[1]], site.operands[i]]):
            return None
        return Part([site.operands[i], counter, array], array.shape, found, path)

    def _users_of_result(self, done: Message, i: int) -> list[Message]:
        """Up to the first that computes. Each is the only user of the one before."""
        path = [done]
        if done.shape.element_type == schema.TUPLE:
            users = self._uses.users[done.id]
            path += [x for x in users if x.opcode != "get-tuple-element" or x.tuple_index == i]
            if len(path) != 2 or done is self._computation.root:
                return []
        while path[-1] is done or path[-1].opcode in work.FREE:
            if not (user := self._uses.only_user(path[-1])):
                return []
            path.append(user)
        return path[1:]

    def _is_own(self, array: Message, kernel: Message) -> bool:
        """Whether it is a part of a loop's state that only this kernel touches in a turn."""
        if not (following := self._uses.carried(array)) or kernel.control_predecessor_ids:
            return False
        others = (x for x in self._uses.users[array.operand_ids[0]] if x is not array)
        return (
            self._uses.only_user(array) is kernel
            and self._uses.path_to(following, ("bitcast",))[0] is kernel
            and all(x.opcode == array.opcode and x.tuple_index != array.tuple_index for x in others)
        )

    def _available(self, counter: Message, start: Message) -> Message | None:
        """Its value, for a call that begins there. XLA may copy it out of the state only later."""
        if not self._missing_before(counter, start) or self._uses.carried(counter):
            return counter
        if counter.opcode == "copy" and self._uses.carried(self._computation.operands(counter)[0]):
            return self._copy(*self._computation.operands(counter))
        return None

    def _copy(self, x: Message) -> Message:
        return self._computation.make("copy", x.shape, operand_ids=[x.id])

    def _missing_before(self, x: Message, start: Message) -> list[Message]:
        """It and what it needs, as far as those are new or come later."""
        if self._uses.position.get(x.id, len(self._uses.position)) < self._uses.position[start.id]:
            return []
        return [
            *(z for y in self._computation.operands(x) for z in self._missing_before(y, start)),
            x,
        ]

    def _body_of(self, kernel: Message) -> Computation | None:
        """Of a fusion, which XLA may run on another stream."""
        if kernel.opcode == "async-start":
            (wrapper,) = self._computation.module.callees(kernel)
            numbers = [x.parameter_number for x in wrapper.operands(wrapper.root)]
            kernel = wrapper.root if numbers == [*range(len(kernel.operand_ids))] else kernel
        return self._computation.module.callees(kernel)[0] if kernel.opcode == "fusion" else None

    @functools.cached_property
    def _before(self) -> ordering.Predecessors:
        return ordering.predecessors(self._computation)


def _has_one_type(values: Sequence[Message]) -> bool:
    """A bitcast between them may give the same bits another type."""
    return len({x.shape.element_type for x in values}) == 1


def _is_plain_and_large(site: Site, launches: Sequence[Launch]) -> bool:
    kernel, wholes = (
        launches[0].native.kernel,
        site.results if site.spec.is_gather else [x.shape for x in site.operands],
    )
    return (
        len(launches) == 1
        and not launches[0].codec
        and bool(kernel and kernel.algorithm == "two_shot" and kernel.protocol != "low_latency")
        and all(x.element_type in schema.HALVES and shapes.size(x) >= _LEAST_VALUES for x in wholes)
    )
