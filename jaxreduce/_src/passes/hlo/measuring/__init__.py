"""Times the kernels and XLA for the kinds of call in a program, while XLA compiles it."""
