"""Value types, and helpers that define primitives. This layer holds no state of the machine."""
