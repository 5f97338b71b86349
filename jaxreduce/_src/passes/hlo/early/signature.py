"""Keeps the layouts of a program's arguments and results through the stage before the scheduler.

XLA takes them from the entry's parameters and root after an edit, and has not yet laid those out.
"""

from collections.abc import Iterator

from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message


def why_not_kept(module: Module) -> str | None:
    signature = module.proto.host_program_shape
    for shape in (*signature.parameters, signature.result):
        for array in _arrays(shape):
            if array.layout.memory_space:  # XLA would spread it to the parameter's users
                return "the program has an argument or a result in host memory"
            if len(array.layout.minor_to_major) != len(array.dimensions):
                return "XLA is to choose the layout of an argument or a result"
    return None


def has_row_major_arguments(module: Module) -> bool:
    parameters = module.proto.host_program_shape.parameters
    return all(shapes.is_row_major(x) for shape in parameters for x in _arrays(shape))


def keep(module: Module) -> None:
    """The root gets a copy, because its own layout can be one that a custom call needs."""
    signature, entry = module.proto.host_program_shape, module.entry
    for x in entry.instructions:
        if x.opcode == "parameter":
            x.shape.CopyFrom(signature.parameters[x.parameter_number])
    if entry.root.shape != signature.result:
        made = [*_copy(entry, entry.root, signature.result)]
        entry.replace_values({}, made)
        entry.proto.root_id = made[-1].id


def _copy(entry: Computation, x: Message, shape: Message) -> Iterator[Message]:
    """The last is the copy. XLA refuses to copy a tuple that has several types of floats."""
    if shape.element_type != schema.TUPLE:
        yield entry.make("copy", shape, operand_ids=[x.id])
        return
    ids = []
    for i, (given, wanted) in enumerate(zip(x.shape.tuple_shapes, shape.tuple_shapes, strict=True)):
        part = entry.make("get-tuple-element", given, operand_ids=[x.id], tuple_index=i)
        made = [part, *_copy(entry, part, wanted)] if given != wanted else [part]
        yield from made
        ids.append(made[-1].id)
    yield entry.make("tuple", shape, operand_ids=ids)


def _arrays(shape: Message) -> Iterator[Message]:
    if shape.element_type != schema.TUPLE:
        yield shape
    for part in shape.tuple_shapes:
        yield from _arrays(part)
