"""What each instruction has to follow, in any new schedule.

Operands and control edges are not enough. XLA has removed the copies that its own schedule makes
needless, so an instruction may overwrite a buffer that an unrelated earlier one reads.
"""

import collections
from collections.abc import Iterable, Iterator

from jaxreduce._src.core import packing
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.schedule import work

Predecessors = dict[int, set[int]]  # ids, by id

_FORWARDING = ("bitcast", "get-tuple-element", "tuple", "opt-barrier", "add-dependency")
_IN_PLACE_IN_A_FUSION = ("dynamic-update-slice", "scatter", "sort", "custom-call", "fusion")


def predecessors(computation: Computation) -> Predecessors:
    """The accesses to a buffer keep their order, unless both only read it."""
    values = _values(computation)
    found: Predecessors = {}
    writers, readers = (collections.defaultdict[_Buffer, set[int]](set) for _ in range(2))
    for x in computation.instructions:
        before = found[x.id] = {*x.operand_ids, *x.control_predecessor_ids}
        if x.opcode in (*_FORWARDING, "parameter"):
            continue
        read = {buffer.owner() for id in x.operand_ids for buffer in _leaves(values[id])}
        made = _at(values[x.id], [1] * work.is_our_start(computation, x))
        written = {buffer.owner() for buffer in _leaves(made)}
        # A done need not follow the writers in its window, so what follows it has to follow them.
        if not (is_done := _is_our_done(computation, x)):
            before.update(*(writers[buffer] for buffer in read | written))
        for buffer in written:
            before |= readers.pop(buffer, set())
            writers[buffer] = writers[buffer] | {x.id} if is_done else {x.id}
        for buffer in read - written:
            readers[buffer].add(x.id)
    return found


def _is_our_done(computation: Computation, x: Message) -> bool:
    return x.opcode == "async-done" and work.is_our_start(computation, *computation.operands(x))


class _Buffer:
    """An array's memory. Those that may be the same have one owner."""

    def __init__(self, shape: Message) -> None:
        self.shape, self._parent = shape, self

    def owner(self) -> "_Buffer":
        buffer = self
        while buffer._parent is not buffer:
            buffer._parent = buffer._parent._parent  # halves the way for those that follow
            buffer = buffer._parent
        return buffer

    def join(self, other: "_Buffer") -> None:
        self.owner()._parent = other.owner()


_Value = _Buffer | list["_Value"]


def _values(computation: Computation) -> dict[int, _Value]:
    values: dict[int, _Value] = {}
    parameters: dict[int, _Value] = {}
    for x in computation.instructions:
        operands = [values[id] for id in x.operand_ids]
        if x.opcode == "tuple":
            values[x.id] = operands
        elif x.opcode in _FORWARDING:
            values[x.id] = _at(operands[0], [x.tuple_index] * (x.opcode == "get-tuple-element"))
        elif work.is_our_start(computation, x):  # its done goes on reading the operands
            values[x.id] = [operands, _new(x.shape.tuple_shapes[1])]
            for alias in x.output_operand_aliasing:
                given = _at(operands[alias.operand_index], alias.operand_shape_index)
                _join_by_size(_at(values[x.id], alias.output_shape_index), given)
        elif _is_our_done(computation, x):
            values[x.id] = _at(operands[0], [1])
        else:
            values[x.id] = _new(x.shape)
            if x.opcode == "parameter":
                parameters[x.parameter_number] = values[x.id]
            elif _may_be_in_place(computation, x):
                _join_by_size(values[x.id], operands)

    result, module = values[computation.proto.root_id], computation.module
    if computation is not module.entry:  # a loop's state, or a branch's, stays where it is
        _join_by_size(result, [*parameters.values()])
    for donation in module.proto.input_output_alias.entries if computation is module.entry else ():
        given = _at(parameters[donation.parameter_number], donation.parameter_shape_index)
        _join_by_size(_at(result, donation.output_shape_index), given)
    return values


def _may_be_in_place(computation: Computation, instruction: Message) -> bool:
    if instruction.output_operand_aliasing:
        return True
    if instruction.opcode == "fusion":
        (fused,) = computation.module.callees(instruction)
        return any(x.opcode in _IN_PLACE_IN_A_FUSION for x in fused.proto.instructions)
    return instruction.opcode not in ("custom-call", "copy")


def _join_by_size(first: _Value, second: _Value) -> None:
    """Any array of one may be any array of the other that has as many bytes."""
    by_size = collections.defaultdict[int, tuple[list[_Buffer], list[_Buffer]]](lambda: ([], []))
    for side, value in enumerate((first, second)):
        for buffer in _leaves(value):
            by_size[packing.nbytes([shapes.type_of(buffer.shape)])][side].append(buffer)
    for firsts, seconds in by_size.values():
        for buffer in (*firsts, *seconds) if firsts and seconds else ():
            buffer.join(firsts[0])


def _new(shape: Message) -> _Value:
    return (
        [*map(_new, shape.tuple_shapes)] if shape.element_type == schema.TUPLE else _Buffer(shape)
    )


def _at(value: _Value, index: Iterable[int]) -> _Value:
    for i in index:
        assert isinstance(value, list)
        value = value[i]
    return value


def _leaves(value: _Value) -> Iterator[_Buffer]:
    if isinstance(value, list):
        for element in value:
            yield from _leaves(element)
    else:
        yield value
