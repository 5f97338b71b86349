"""The numeric contract in plain JAX, with the bits of cpp/core."""
