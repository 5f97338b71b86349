"""What moves in a schedule, how far, and at what cost."""

import sys

import pytest
from counting import assert_linear, steps
from schedules import Program, floats

from jaxreduce._src.passes.hlo.schedule import ordering

OBSTACLES = {
    **{
        opcode: lambda program, x, opcode=opcode: program.add(opcode, x)
        for opcode in ("send", "outfeed", "after-all", "copy-done", "all-reduce", "new-opcode")
    },
    "a collective in a fusion": lambda program, x: program.fusion(x, "all-reduce"),
    "an unknown call": lambda program, x: program.library_call(x, target="mosaic_gpu"),
    "a side effect": lambda program, x: program.library_call(x, custom_call_has_side_effect=True),
    "a copy to the host": lambda program, x: program.add("copy", x, shape=floats(1 << 16, 5)),
}
every_kind = pytest.mark.parametrize("is_long", [False, True], ids=["api", "long"])


def add_sum(program, x, is_long):
    return program.long_sum(x)[1] if is_long else program.api_sum(x)


def letters(order, **named):
    """The named instructions, and ( and ) or c for the sums."""
    by_id = {x.id: letter for letter, x in named.items()}
    others = {"async-start": "(", "async-done": ")"}
    return "".join(
        by_id.get(x.id) or others.get(x.opcode) or "c" * ("all_reduce" in x.custom_call_target)
        for x in order
    )


@every_kind
@pytest.mark.parametrize("kind", [None, *OBSTACLES])
def test_a_sum_passes_only_what_is_known_to_be_safe(kind, is_long):
    make = OBSTACLES.get(kind, lambda program, x: program.fusion(x, "tanh"))
    program = Program()
    x, y = program.parameter(), program.parameter()
    operand = program.library_call(x)
    before = make(program, y)
    user = program.library_call(add_sum(program, operand, is_long))
    after = make(program, y)
    assert letters(program.scheduled(), b=before, u=user, a=after) == ("bcua" if kind else "(ba)u")


@every_kind
@pytest.mark.parametrize("kind", OBSTACLES)
def test_an_unknown_user_does_not_move(kind, is_long):
    program = Program()
    x, y = program.parameter(), program.parameter()
    user = OBSTACLES[kind](program, add_sum(program, x, is_long))
    after = program.library_call(y)
    assert letters(program.scheduled(), u=user, a=after) == "cua"


@every_kind
def test_no_sum_queues_behind_a_receive(is_long):
    program = Program()
    x, y = program.parameter(), program.parameter()
    receive = program.add("recv", y)
    add_sum(program, x, is_long)
    work, send = program.library_call(y), program.add("send", y)
    assert letters(program.scheduled(), r=receive, w=work, s=send) == "rcws"


@pytest.mark.parametrize(("operand", "passed"), [("dies", 20), ("lives on", 8), ("is given", 8)])
def test_a_sum_moves_far_only_if_its_result_takes_its_operands_place(operand, passed):
    program = Program()
    x, y = program.parameter(), program.parameter()
    x = x if operand == "is given" else program.library_call(x)
    for _ in range(20):
        y = program.library_call(y)
    total = program.api_sum(x)
    program.add("outfeed", total, *[x] * (operand == "lives on"))
    opcodes = [x.opcode for x in program.scheduled()]
    assert opcodes[opcodes.index("async-start") :].count("custom-call") == passed


@pytest.mark.parametrize(
    ("attributes", "is_long"),
    [(b"{over_pcie=true}", True), (b"{not_over_pcie = true, over_pcie = false}", False)],
)
def test_the_link_is_read_from_the_attributes(attributes, is_long):
    program = Program()
    x, y = program.parameter(), program.parameter()
    program.long_sum(x, attributes)
    work = program.library_call(y)
    assert letters(program.scheduled(), w=work) == ("(w)" if is_long else "cw")


@every_kind
@pytest.mark.parametrize("shape", ["independent", "piled up", "accumulated"])
def test_the_work_is_linear_in_the_calls(shape, is_long):
    def steps_at(calls):
        program = Program()
        total = x = program.parameter()
        operands = (program.library_call(x) for _ in range(calls))
        for operand in list(operands) if shape == "piled up" else operands:
            summed = add_sum(program, operand, is_long)
            total = program.add("add", total, summed) if shape == "accumulated" else summed
        return steps(program.scheduled)

    assert_linear(steps_at, 100)


def test_computations_can_be_nested_deeply():
    program = Program()
    caller = program.module.entry
    for _ in range(sys.getrecursionlimit()):
        callee = program.module.new_computation([], floats(1), "main")
        caller.complete([caller.make("call", floats(1), called_computation_ids=[callee.proto.id])])
        caller = callee
    innermost, *_, outermost = program.module.reachable()
    assert (innermost, outermost) == (caller, program.module.entry)


def test_what_follows_a_done_still_follows_the_writers_in_its_window():
    program = Program()
    x, y = program.parameter(), program.parameter()
    start, done = program.long_sum(x)
    reader = program.add("add", y, x)  # like `overwriter`, it may write where its operand lies
    program.steps[-2:] = [reader, done]
    overwriter = program.add("add", y, done)
    program.module.entry.arrange(program.steps)
    program.module.entry.proto.root_id = overwriter.id
    before = ordering.predecessors(program.module.entry)
    assert before[done.id] == {start.id} and reader.id in before[overwriter.id]
