"""Keeps XLA from loading code in the middle of a run, while a peer's kernel may wait.

cpp/gpu/collectives/launch_guard.h says why that could deadlock. A call guards its own launch, but
not its replay from a graph, and only in the first runs that reach it.
"""

import itertools
from collections.abc import Callable

import jax

from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import graphs, work

# The beginnings of the targets that XLA loads when a run begins, and of others that it captures.
_LOADED_EARLY = (PREFIX, "AllocateBuffer", "__gpu$")
_CAPTURED = (
    "__cublas$gemm",
    "__cublas$lt",
    "__cudnn$fmha",
    "__cub$",
    "xla.gpu.ext.cub_",
    "mosaic_gpu",
    "triton_kernel_call",
    "te_",
)
_OTHER_LIBRARIES = {*finding.OPCODES, "fft", "send", "recv"}  # XLA's collectives call NCCL

_Test = Callable[[Message], bool]


def add(module: Module, *, can_meet: bool) -> None:
    """The ranks can't meet if one may wait for what another does only later in the program."""
    calls = _first_within(module, finding.communicates)
    if module.entry not in calls:
        return
    _exclude_branches_in_loops(module)
    if not can_meet:
        return
    loads = _or_within(module, _calls_a_library)

    def may_skip_a_library(x: Message) -> bool:
        return x.opcode in ("while", "conditional") and module.trip_count(x) is None and loads(x)

    loads_late = _or_within(module, may_skip_a_library)
    is_uncaptured = _or_within(module, _is_uncaptured)
    own = finding.own_computations(module)
    bodies = [work.body_of(c, x) for c in own for x in c.instructions if work.is_our_start(c, x)]
    for computation in (*own, *bodies):  # between hosts, a body has NCCL's calls among ours
        if call := calls.get(computation):
            _add_meetings(computation, module.config(call), is_uncaptured, loads_late)


def _exclude_branches_in_loops(module: Module) -> None:
    """XLA builds the graph of a loop's body in the second turn, and loads a kernel for a branch."""
    loops = [
        callee
        for computation in finding.own_computations(module)
        for instruction in computation.instructions
        if instruction.opcode == "while"
        for callee in module.callees(instruction)
    ]
    for computation in finding.own_computations(module, within=loops):
        for instruction in computation.instructions:
            if instruction.opcode == "conditional":
                graphs.exclude(module.callees(instruction)[0])


def _add_meetings(
    computation: Computation, config: str, is_uncaptured: _Test, loads_late: _Test
) -> None:
    """The ranks meet wherever XLA ends a graph, so no replay lies next to a library's own call.

    They do so in the first runs. A library in a branch can be new in any run, so there they always
    meet. `config` is that of a call, whose groups they are.
    """

    def meets(x: Message) -> str | None:
        start = computation.operands(x)[0] if x.opcode == "async-done" else x
        if loads_late(start):
            return "always"
        return "cold" if is_uncaptured(start) and x.custom_call_target != PROLOGUE else None

    steps = [x for x in computation.instructions if x.opcode not in (*work.FREE, "tuple")]
    replacements: dict[int, list[Message]] = {}
    for when, adjacent in itertools.groupby(steps, meets):
        if when:
            stretch, attributes = [*adjacent], f'{{meets = "{when}", {config[1:]}'.encode()
            before, after = (graphs.new_prologue(computation, attributes) for _ in range(2))
            replacements[stretch[0].id] = [before, stretch[0]]
            replacements.setdefault(stretch[-1].id, stretch[-1:]).append(after)
    computation.splice(replacements)


def _calls_a_library(x: Message) -> bool:
    if x.opcode == "custom-call":
        return not x.custom_call_target.startswith(_LOADED_EARLY)
    return x.opcode.removesuffix("-start") in _OTHER_LIBRARIES


def _is_uncaptured(x: Message) -> bool:
    if x.opcode in ("while", "copy-start") or x.custom_call_target == PROLOGUE:
        return True
    return _calls_a_library(x) and not x.custom_call_target.startswith(_CAPTURED)


def _first_within(module: Module, test: _Test) -> dict[Computation, Message]:
    """For each computation that has one: an instruction of it or of its callees that passes."""
    found: dict[Computation, Message] = {}
    for computation in module.reachable():
        for x in computation.instructions:
            inner = (found[callee] for callee in _callees(module, x) if callee in found)
            if first := next(itertools.chain(filter(test, [x]), inner), None):
                found[computation] = first
                break
    return found


def _or_within(module: Module, test: _Test) -> _Test:
    """Extends it to the instructions that run one which passes."""
    found = _first_within(module, test)
    return lambda x: test(x) or any(callee in found for callee in _callees(module, x))


def _callees(module: Module, x: Message) -> list[Computation]:
    """From jax 0.12, a collective in a kernel of XLA's own is captured like any other kernel."""
    is_kernel = x.opcode == "fusion" and "__triton_collective" in module.config(x)
    return [] if is_kernel and jax.__version_info__ >= (0, 12) else module.callees(x)
