"""The `key_value` kernel: rows live in files, and a cache of them in fast memory feeds an ordinary TBE."""

from optplan.runtime.cache.counters import Counters
from optplan.runtime.cache.folder import StorageError
from optplan.runtime.cache.lookup import KeyValueLookup, cache_counters
from optplan.runtime.cache.sizes import planned_scratch_rows

__all__ = ["Counters", "KeyValueLookup", "StorageError", "cache_counters", "planned_scratch_rows"]
