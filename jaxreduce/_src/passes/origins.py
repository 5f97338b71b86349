"""What computed a value. That tells a pass what a sum of the value adds up."""

import enum
from collections.abc import Iterable

from jaxreduce._src.passes.where import Role


class Origin(enum.IntEnum):
    """Where values of several origins are combined, the result has the greatest."""

    CONSTANT = enum.auto()  # or broadcast, like a scale or a bias
    BACKWARD = enum.auto()
    UNKNOWN = enum.auto()
    NONLINEAR = enum.auto()  # in a backward pass, which does nothing nonlinear to a gradient
    MATMUL = enum.auto()
    REDUCTION = enum.auto()


_ROLES = {
    Origin.BACKWARD: Role.GRADIENT,
    Origin.MATMUL: Role.ACTIVATION,
    Origin.REDUCTION: Role.STATISTIC,
}


def role_of(total: Origin, *, backward: bool) -> Role:
    """Of a sum over ranks, from the origin of its result."""
    if total is Origin.CONSTANT and backward:
        return Role.GRADIENT
    return _ROLES.get(total, Role.OTHER)


def of_result(
    operands: Iterable[Origin],
    whole: Iterable[Origin],
    *,
    makes: Origin | None,
    is_linear: bool,
    backward: bool,
) -> Origin:
    """Of one operation's result.

    Args:
      operands: those that hold data, and not indices or masks.
      whole: those among them that are not broadcast.
      makes: MATMUL or REDUCTION, if the operation is one.
    """
    sources = set(operands) - {Origin.CONSTANT}
    if not sources:
        return Origin.CONSTANT
    if backward and is_linear and not sources <= {Origin.NONLINEAR, Origin.REDUCTION}:
        return Origin.BACKWARD
    if makes:
        return makes
    origin = max(whole, default=Origin.CONSTANT)
    if is_linear or origin is Origin.REDUCTION:
        return origin
    return Origin.NONLINEAR if backward else Origin.UNKNOWN
