"""Short names for values, which are the same in every process and every run."""

import hashlib
from typing import Any


def digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
