"""The keyword options that the collectives share."""

import dataclasses
from typing import Literal, get_args

Algorithm = Literal["one_shot", "two_shot"]
Implementation = Literal["native", "xla"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    deterministic: bool = False
    algorithm: Algorithm | None = None
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        _require("deterministic", self.deterministic, (False, True))
        _require("algorithm", self.algorithm, (None, *get_args(Algorithm)))
        _require("implementation", self.implementation, (None, *get_args(Implementation)))

    def given(self) -> str:
        """The options that differ from their defaults, as a caller would write them."""
        return ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if value)

    def __repr__(self) -> str:
        return f"Options({self.given()})"


def _require(name: str, value: object, accepted: tuple[object, ...]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in accepted):
        choices = ", ".join(map(repr, accepted))
        raise ValueError(f"jaxreduce: {name}={value!r} is not accepted. Use one of {choices}.")
