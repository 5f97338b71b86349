"""Small scheduled programs, written by hand, for the passes that move instructions."""

from jaxreduce._src.passes.hlo.ir import schema
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import overlapping, streams, work

FLOAT32 = 11


def floats(length, memory_space=0):
    layout = {"minor_to_major": [0], "memory_space": memory_space}
    return schema.Shape(element_type=FLOAT32, dimensions=[length], layout=layout)


class Program:
    """Its arrays have 256 KiB, the least for a long call."""

    def __init__(self):
        empty = schema.Module(computations=[{"id": 1}], entry_computation_id=1)
        self.module, self.steps = Module(empty.SerializeToString()), []

    def add(self, opcode, *operands, shape=None, **fields):
        ids = [x.id for x in operands]
        step = self.module.entry.make(opcode, shape or floats(1 << 16), operand_ids=ids, **fields)
        self.steps.append(step)
        return step

    def parameter(self):
        return self.add("parameter", parameter_number=len(self.steps))

    def library_call(self, *operands, target="__cublas$gemm", **fields):
        return self.add("custom-call", *operands, custom_call_target=target, **fields)

    def fusion(self, operand, opcode):
        fused = self.module.new_computation([operand.shape], operand.shape, "main")
        fused.complete([fused.make(opcode, operand.shape, operand_ids=[fused.instructions[0].id])])
        return self.add("fusion", operand, called_computation_ids=[fused.proto.id])

    def api_sum(self, operand):
        return self.library_call(operand, target="jaxreduce_all_reduce")

    def long_sum(self, operand, attributes=b"{over_pcie = true}"):
        """As `enable` leaves it, with an empty window. Returns the start and the done."""
        call = self.library_call(
            operand, target="jaxreduce_all_reduce", backend_config=attributes, shape=operand.shape
        )
        call.frontend_attributes.map[finding.REPLACES] = "all-reduce"
        self.module.entry.arrange([operand])
        self.steps[-1:] = overlapping._made_async(self.module.entry, call)
        return self.steps[-2:]

    def scheduled(self, shares_gpus=False, hides=True):
        """The instructions after the pass. The last one is the result."""
        entry = self.module.entry
        entry.arrange(self.steps)
        entry.proto.root_id = self.steps[-1].id
        overlapping.overlap_api_calls(self.module)
        streams.arrange(
            self.module, can_overlap=True, has_one_stream=True, shares_gpus=shares_gpus, hides=hides
        )
        return entry.instructions


def on_one_stream(module, *, late):
    """Runs each call at the beginning or at the end of its window."""
    for computation in module.reachable():
        replacements = {}
        for id, done in work.dones_by_start(computation).items():
            call = streams._inlined(computation, computation[id], done.id)
            replacements |= {id: [] if late else call, done.id: call if late else []}
        computation.splice(replacements)
