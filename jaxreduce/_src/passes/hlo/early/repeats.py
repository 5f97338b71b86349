"""Gathers a value once, where XLA's partitioner gathers it for each of several nearby matmuls."""

from jaxreduce._src.passes.hlo.early import views
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.ir import groups
from jaxreduce._src.passes.hlo.ir.schema import Message

# The gathered value stays in memory meanwhile. A transformer layer's backward pass has about 20.
_MOST_MATMULS_BETWEEN = 24


def merge(graph: Graph) -> None:
    """A repeat in the backward pass saves memory, and stays. So does one after a loop or a branch.

    What `jax.checkpoint` repeats has another operand.
    """
    firsts: dict[object, tuple[Message, int]] = {}  # each with the matmuls before it
    merged, matmuls = {}, 0
    for x in graph.instructions:
        matmuls += bool(graph.flops(x))
        if x.opcode in ("while", "conditional", "call"):
            firsts.clear()
        if x.opcode != "all-gather" or not graph.is_free(x) or not (members := groups.members(x)):
            continue
        key = (
            *x.operand_ids,
            *x.dimensions,
            repr(sorted(members)),
            x.use_global_device_ids,
            _is_backward(graph, x),
        )
        first, before = firsts.setdefault(key, (x, matmuls))
        if matmuls - before > _MOST_MATMULS_BETWEEN:
            firsts[key] = x, matmuls
        elif first is not x:
            merged[x.id] = first.id
    graph.computation.redirect(merged)


def _is_backward(graph: Graph, x: Message) -> bool:
    """The partitioner names a gather after its operand, so its users have to tell."""
    users = graph.users[x.id] if x.opcode in ("all-gather", "concatenate", *views.OPCODES) else ()
    return "transpose(" in x.metadata.op_name or any(_is_backward(graph, y) for y in users)
