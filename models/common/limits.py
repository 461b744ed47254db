"""The largest inputs that optplan takes, above which it refuses at once, and the gap at which a search stops."""

DEFAULT_GAP_LIMIT = 1e-3

MAX_TABLES = 100_000
MAX_RANKS = 16_384
MAX_SHARDS = 50_000_000  # in one plan; only many data-parallel tables on very many ranks come near
MAX_ROWS = 2**40
MAX_DIM = 65_536
MAX_FEATURES_PER_TABLE = 10_000
MAX_BATCH_SIZE = 2**30
MAX_POOLING_FACTOR = 1e9
MAX_BYTES = 2**60
MAX_SHARD_WIDTH = 8192  # the widest table that FBGEMM's kernels are known to run; wider ones are split
MAX_CUDA_SHARD_WIDTH = 2048  # the widest that its split TBE takes on a GPU
