"""Watches what a rank sends."""

from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist


@contextmanager
def exchanges_on(channel):
    """Collects a list of (peer, bytes) for each exchange in which this rank sends on a channel."""
    exchanges, start = [], dist.batch_isend_irecv

    def spy(operations):
        sends = [(op.group_peer, op.tensor.nbytes) for op in operations if op.op is dist.isend and op.tag == channel]
        exchanges.extend([sends] if sends else [])
        return start(operations)

    with patch.object(dist, "batch_isend_irecv", spy):
        yield exchanges
