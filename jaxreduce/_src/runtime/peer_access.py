"""Reads how far NCCL may use peer access, and where the GPUs are on the PCI bus.

Administrators limit peer access where it hangs or is slow, so the kernels obey the same settings.
"""

import contextlib
import functools
import os
import re
from pathlib import Path

from jaxreduce._src.core.topology import Distance, PciLocation, PeerLimit

_SYSTEM_FILE = "/etc/nccl.conf"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_BY_NUMBER = (Distance.LOC, Distance.PIX, Distance.PXB, Distance.PHB, Distance.SYS)


def limit() -> PeerLimit | None:
    """Like NCCL, this ignores a value that it does not know."""
    if _leading_integer(_setting("NCCL_P2P_DISABLE")) == 1:
        return PeerLimit(Distance.LOC, "NCCL_P2P_DISABLE=1")
    text = _setting("NCCL_P2P_LEVEL")
    if text in Distance.__members__:
        return PeerLimit(Distance[text], f"NCCL_P2P_LEVEL={text}")
    if text[:1].isdigit() and (number := _leading_integer(text)) is not None:
        level = _BY_NUMBER[min(number, len(_BY_NUMBER) - 1)]
        return PeerLimit(level, f"NCCL_P2P_LEVEL={text} ({level.name})")
    return None


def locate(bus: str) -> PciLocation | None:
    """None if sysfs does not show this PCI address, as in some containers."""
    try:
        device = (_PCI_DEVICES / bus.lower()).resolve(strict=True)
        numa_node = int((device / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    bridges = [part for part in device.parent.parts if re.fullmatch(r"\w+:\w\w:\w\w\.\w", part)]
    # After the CPU's root port, each switch appears as an upstream and a downstream port.
    return PciLocation(numa_node, bridges[1::2])


def _setting(name: str) -> str:
    """The environment overrides the user's file, which overrides the system's."""
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for settings in (os.environ, _read_file(own_file), _read_file(_SYSTEM_FILE)):
        if name in settings:
            return settings[name]
    return ""


@functools.cache
def _read_file(path: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path(path).read_text(errors="replace").splitlines():
            name, equals, value = line.partition("=")
            if equals:
                settings.setdefault(name, value)
    return settings


def _leading_integer(text: str) -> int | None:
    """As C's `strtol` reads it with base 0."""
    for digits, base in (("0[xX][0-9a-fA-F]+", 16), ("0[0-7]*", 8), ("[0-9]+", 10)):
        if match := re.match(rf"\s*[+-]?{digits}", text):
            return int(match[0], base)
    return None
