"""The `key_value` kernel: rows live in files, and a cache of them in fast memory feeds an ordinary TBE."""

from optplan.runtime.lookups.cache.counters import Counters
from optplan.runtime.lookups.cache.folder import StorageError
from optplan.runtime.lookups.cache.lookup import KeyValueLookup, cache_counters
from optplan.runtime.lookups.cache.sizes import planned_scratch_rows

__all__ = ["Counters", "KeyValueLookup", "StorageError", "cache_counters", "planned_scratch_rows"]
