"""The public functions and their primitives."""
