"""The limits that Python shares with C++. A test compares them with the extension modules'."""

MAX_RANKS = 8  # in a native group
MAX_NORM_ROW_BYTES = 64 << 10

VECTOR_BYTES = 16  # the GPU kernels move whole vectors
CHUNK_ROW_MULTIPLE = 128  # of a rank's rows in a collective matmul
RUN_MULTIPLE = 32
CODED_RUN_MULTIPLE = 1024
PACK_ALIGNMENT = 32  # values; of each array in what crosses between hosts
MAX_GROUPED_LENGTH = 1 << 30  # of any dimension of a ragged matmul

# The lengths of two scratch buffers, which XLA allocates as extra results.
MAX_PROGRESS_COUNTS = 256
MAX_PARTIAL_MAXIMA = 1024

# A small sum with its neighbours.
MAX_FUSED_VECTORS = 2048  # in a block's rows
MAX_SKINNY_ROWS = 64
MAX_WEIGHTS = 4
SKINNY_COLUMNS, SKINNY_DEPTH = 128, 128
MAX_ROW_THREADS = 640
MAX_ROW_INSTRUCTIONS, MAX_ROW_ARRAYS, ROW_SCALARS = 48, 16, 32
ROW_VALUES = 16  # that a thread has
ROW_OPERATIONS = [
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "convert", "load", "store"),
    *("keep", "recall", "look_up"),
    *("sqrt", "rsqrt", "less", "less_equal", "equal", "not_equal", "where", "unless"),
    *("row_sum", "sum_of_squares", "largest_magnitude"),
]
