"""The keyword options that the collectives share."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from jaxreduce._src.core.collectives import CollectiveSpec

NATIVE_DTYPES = (jnp.float32, jnp.float16, jnp.bfloat16)
LOSSLESS_DTYPES = (jnp.bfloat16, jnp.float32)
ADDED_IN_FLOAT32 = (*NATIVE_DTYPES, jnp.complex64)  # which is two float32

Compression = Literal["q8", "q6", "q4", "fp8", "q4x", "lossless"]
ChunkedAlgorithm = Literal["two_shot", "direct", "pairwise"]  # all but an all-reduce's
Algorithm = Literal["one_shot", ChunkedAlgorithm]
Implementation = Literal["native", "xla"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requirements:
    """What a call's options demand of its implementation. One option can imply several."""

    ordered: bool = False  # a reduction must add in rank order
    must_be_native: bool = False
    must_be_xla: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    compression: Compression | None = None  # of sums and exchanges, so also of a gather's gradient
    forward_compression: Compression | None = None  # of gathers
    deterministic: bool = False
    algorithm: Algorithm | None = None
    implementation: Implementation | None = None
    # The rest are no keywords.
    is_swapped: bool = False  # the program called `lax`, so it has to work wherever that does
    obstacle: str | None = None  # why such a call has to be `lax`'s after all

    def __post_init__(self) -> None:
        require("deterministic", self.deterministic, (False, True))
        require("algorithm", self.algorithm, (None, *get_args(Algorithm)))
        require("implementation", self.implementation, (None, *get_args(Implementation)))
        for name, compression in self.compressions.items():
            require(name, compression, (None, *get_args(Compression)))
            if self.algorithm not in (None, "two_shot"):
                raise ValueError(
                    f"jaxreduce: {name}={compression!r} is always two-shot. "
                    f"Remove algorithm={self.algorithm!r}, or the compression."
                )

    @property
    def compressions(self) -> dict[str, Compression]:
        both = {"compression": self.compression, "forward_compression": self.forward_compression}
        return {name: value for name, value in both.items() if value is not None}

    def compression_of(self, spec: CollectiveSpec) -> Compression | None:
        if spec.is_gather:
            return self.forward_compression
        return self.compression if spec.compresses else None

    def compressing(self, spec: CollectiveSpec, compression: Compression | None) -> "Options":
        """With this as the only compression."""
        own, forward = (None, compression) if spec.is_gather else (compression, None)
        return dataclasses.replace(self, compression=own, forward_compression=forward)

    @property
    def requirements(self) -> Requirements:
        return Requirements(
            ordered=self.deterministic or self.algorithm is not None,
            must_be_native=self.implementation == "native",
            must_be_xla=self.implementation == "xla",
        )

    def codec_reason(self, spec: CollectiveSpec) -> str | None:
        """Why a pass did or did not compress this transfer. None if the caller chose."""
        return None

    def transposed(self) -> "Options":
        """For the sum that is this sum's gradient."""
        return self

    def exact(self) -> "Options":
        """For the indices and weights that go with a call's values."""
        return Options(
            algorithm=self.algorithm, implementation=self.implementation, is_swapped=self.is_swapped
        )

    def lenient(self) -> "Options":
        """For a call that a pass takes over where it can, and otherwise leaves to XLA."""
        is_strict = self.implementation == "native"
        return dataclasses.replace(self, implementation=None) if is_strict else self

    def check_operands(self, function: str, xs: Iterable[Any]) -> None:
        for x, (name, compression) in itertools.product(xs, self.compressions.items()):
            if (dtype := jax.typeof(x).dtype) not in NATIVE_DTYPES:
                raise TypeError(
                    f"jaxreduce.{function}: {name}={compression!r} takes float32, "
                    f"float16 or bfloat16, not {dtype}. Give that value a call without compression."
                )

    def keywords(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        del values["is_swapped"], values["obstacle"]
        return {name: value for name, value in values.items() if value}

    def given(self) -> str:
        """The same, as a caller would write them."""
        return ", ".join(f"{name}={value!r}" for name, value in self.keywords().items())

    def __repr__(self) -> str:
        return f"Options({self.given()})"


class Choice(NamedTuple):
    compression: Compression | None
    reason: str


NO_CHOICE = Choice(None, "")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ChosenOptions(Options):
    """The options of a call whose compression a pass has chosen."""

    own: Choice
    of_gradient: Choice
    of_gather: Choice = NO_CHOICE

    @classmethod
    def of(cls, options: Options, own: Choice, of_gradient: Choice) -> "ChosenOptions":
        fields: dict[str, Any] = {**vars(options), "own": own, "of_gradient": of_gradient}
        return dataclasses.replace(cls(**fields), compression=own.compression)

    def with_gather(self, choice: Choice) -> "ChosenOptions":
        """For a scatter, or for the gather that is its transpose."""
        return dataclasses.replace(self, of_gather=choice, forward_compression=choice.compression)

    def codec_reason(self, spec: CollectiveSpec) -> str | None:
        return (self.of_gather if spec.is_gather else self.own).reason or None

    def transposed(self) -> Options:
        return self.of(self, self.of_gradient, self.own)


def require(name: str, value: object, accepted: tuple[object, ...]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in accepted):
        choices = ", ".join(map(repr, accepted))
        raise ValueError(f"jaxreduce: {name}={value!r} is not accepted. Use one of {choices}.")
