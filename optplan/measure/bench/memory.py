"""Measures a rank's memory."""

import re
import resource
import sys

import torch

from optplan.runtime.embeddings import ShardedEmbeddings
from optplan.runtime.lookups.tbe import TbeLookup

_TBE_STATE = re.compile(r"(weights|momentum\d)(_host|_dev|_uvm)?")


def allocated_bytes(embeddings: ShardedEmbeddings) -> int:
    """The whole of every allocation that holds weights or optimizer state. Rows in files do not count."""
    tensors = []
    for lookup in embeddings.lookups:
        if isinstance(lookup, TbeLookup):
            tensors += [tensor for shard in range(len(lookup.shards)) for tensor in lookup.tensors(shard)]
            tensors += [getattr(lookup.tbe, name) for name in dir(lookup.tbe) if _TBE_STATE.fullmatch(name)]
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.dtype != torch.int64)  # not placeholders
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_bytes(device: torch.device) -> int:
    """The most that this process has ever held on a device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
