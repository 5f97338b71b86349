"""The steps that real_models.py times."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax.sharding import PartitionSpec as P
from models import training
from models.llama import FEATURES, Llama
from models.moe import Moe
from models.tensors import integers

# A function from a state and other arguments to the next state and an output, and their `Tensor`s.
Program = tuple[Callable[..., tuple[Any, Any]], tuple[Any, ...]]

# What people set for training on GPUs. O1 hides latency in the schedule, and pipelines and unrolls
# loops. The rest combines a layer's collectives, and prefers cuBLAS.
TUNED = {
    "optimization_level": 19,  # O1
    "xla_gpu_all_gather_combine_threshold_bytes": 1 << 30,
    "xla_gpu_all_reduce_combine_threshold_bytes": 1 << 30,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 1 << 27,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    "xla_gpu_enable_triton_gemm": False,
}


@dataclasses.dataclass(frozen=True)
class Inference:
    """Tensor parallel. Each sequence gets `tokens` more, which fill its cache of `length`."""

    model: Llama
    batch: int
    tokens: int
    length: int
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    tolerance = 0.05  # the versions round their sums differently, and each layer adds to that

    def mesh_shape(self, ranks: int) -> tuple[int, int]:
        return 1, ranks

    def program(self, ranks: int) -> Program:
        model, start = self.model, self.length - self.tokens
        tokens = integers((self.batch, self.tokens), P(), 0, model.vocabulary)
        cache = model.cache(self.batch, self.length)
        return model.extend, (cache, model.weights(), tokens, integers((), P(), start, start))

    @property
    def bytes_in_a_sum(self) -> int:
        return 2 * self.batch * self.tokens * self.model.width


@dataclasses.dataclass(frozen=True)
class Training:
    """FSDP over groups of `tensor_ranks`, or of all ranks. `batch` counts a rank's sequences."""

    model: Llama
    batch: int
    tokens: int
    tensor_ranks: int | None = 1
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    tolerance = 0.1  # Adam squares the gradient, which doubles its error

    def mesh_shape(self, ranks: int) -> tuple[int, int]:
        return ranks // (self.tensor_ranks or ranks), self.tensor_ranks or ranks

    def program(self, ranks: int) -> Program:
        model = dataclasses.replace(self.model, residual=FEATURES)
        tokens = integers((self.batch * ranks, self.tokens + 1), P("data"), 0, model.vocabulary)
        return functools.partial(training.train, model), (training.initial_state(model), tokens)


Step = Inference | Training

# XLA's `ragged_dot` copies the rows for each expert, so with more tokens four ranks of a mixture
# would outgrow one H100. Those steps end their waves of 8, when few others still hold memory.
_TRAINING = {
    "fsdp": Training(Llama(4), batch=2, tokens=1024),
    "fsdp-tp": Training(Llama(4), batch=2, tokens=1024, tensor_ranks=2),
    "moe-train": Training(Moe(2), batch=1, tokens=512),
}
STEPS: dict[str, Step] = {
    **{f"decode-{n}": Inference(Llama(16), batch=n, tokens=1, length=512) for n in (1, 8, 64)},
    "moe-decode": Inference(Moe(4), batch=8, tokens=1, length=512),
    "moe-prefill": Inference(Moe(4), batch=1, tokens=1536, length=1536),
    "prefill": Inference(Llama(16), batch=1, tokens=2048, length=2048),
    **{
        name + suffix: dataclasses.replace(step, flags=flags)
        for name, step in _TRAINING.items()
        for suffix, flags in (("", {}), ("-tuned", TUNED))
    },
}
# With two ranks that share a link to host memory, about a third of these steps is exposed transfer.
# Their vocabulary is small, so that the layers' transfers are all that count.
OVER_PCIE: dict[str, Step] = {
    "tp": Training(Llama(4, vocabulary=2048), batch=2, tokens=1024, tensor_ranks=None),
    "prefill-70b": Inference(
        Llama(4, width=8192, heads=64, hidden=28672, vocabulary=2048),
        batch=1,
        tokens=2048,
        length=2048,
    ),
}
STEPS |= OVER_PCIE


def tiny(step: Step) -> Step:
    """The same step at a size for CPUs."""
    sizes: dict[str, Any] = {"width": 64, "head_width": 8, "hidden": 64, "vocabulary": 128}
    if isinstance(step.model, Moe):
        sizes |= {"experts": 8, "experts_per_token": 2}
    model = dataclasses.replace(step.model, layers=2, **sizes)
    step = dataclasses.replace(step, model=model, tokens=min(step.tokens, 16))
    return dataclasses.replace(step, length=16) if isinstance(step, Inference) else step
