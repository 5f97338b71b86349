"""The limits that Python shares with C++. A test compares them with the extension modules'."""

MAX_RANKS = 8  # in a native group
MAX_NORM_ROW_BYTES = 64 << 10

VECTOR_BYTES = 16  # the GPU kernels move whole vectors
CHUNK_ROW_MULTIPLE = 128  # of a rank's rows in a collective matmul
RUN_MULTIPLE = 32
CODED_RUN_MULTIPLE = 1024
MAX_GROUPED_LENGTH = 1 << 30  # of any dimension of a ragged matmul

# The lengths of two scratch buffers, which XLA allocates as extra results.
MAX_PROGRESS_COUNTS = 256
MAX_PARTIAL_MAXIMA = 1024
