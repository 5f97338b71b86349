"""Lets a serialized program set up its communicators as it is loaded, in every process."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxreduce._src import compiler_compat
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.core.topology import DeviceGroup
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import work
from jaxreduce._src.runtime import communicators, discovery
from jaxreduce._src.runtime.bootstrap import SetupError

Need = tuple[str, tuple[DeviceGroup, ...]]  # the name of a call's communicators, and its groups


@dataclasses.dataclass(frozen=True)
class _Executable:
    """It is unpickled as its bytes, right before JAX loads those."""

    serialized: bytes
    needs: Sequence[Need]

    def __reduce__(self) -> tuple[Any, ...]:
        return connected, (self.serialized, self.needs)


def connected(serialized: bytes, needs: Sequence[Need]) -> bytes:
    """Serialized programs hold this function's name."""
    known = {device.id: device for device in discovery.local_devices("cuda")[0].client.devices()}
    for name, groups in needs:
        devices = [known.get(id) for group in groups for id in group]
        if None in devices or len({device.process_index for device in devices if device}) == 1:
            continue  # loading refuses the first case, and does all that the second needs
        topology = discovery.topology_of(devices)
        try:
            if topology.obstacle or topology.spans_hosts(groups):
                raise SetupError(topology.obstacle or "a group of its kernels spans hosts")
            communicators.ensure(topology, name, groups)
        except SetupError as error:
            raise RuntimeError(
                f"jaxreduce can't load this program here, because {error}. Compile it again."
            ) from None
    return serialized


def with_its_needs(executable: Any, serialized: bytes) -> Any:
    if PREFIX.encode() not in (program := compiler_compat.serialized_hlo(executable)):
        return serialized
    module = Module(program)
    calls = (x for c in module.reachable() for x in c.instructions if finding.communicates(x))
    needs = {
        (attributes["communicator"], (*work.groups_of(attributes),))
        for attributes in map(module.attributes, calls)
        if "communicator" in attributes
    }
    return _Executable(serialized, sorted(needs)) if needs else serialized
