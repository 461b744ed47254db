"""Watches what a rank sends, and counts its calls into `torch.distributed`."""

import inspect
import traceback
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch.distributed as dist

from optplan.runtime.comm import ranks


@contextmanager
def exchanges_by(module):
    """Collects the bytes that this rank sends to each rank, for each all-to-all that a module's code starts."""
    exchanges, start = [], dist.all_to_all_single

    def spy(incoming, outgoing, received, sent, *args, **options):
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if next(each for each in callers if each["__name__"] not in (__name__, ranks.__name__)) is vars(module):
            exchanges.append(np.multiply(sent, outgoing.itemsize).tolist())
        return start(incoming, outgoing, received, sent, *args, **options)

    with patch.object(dist, "all_to_all_single", spy):
        yield exchanges


@contextmanager
def distributed_calls():
    """Collects the name of every function of `torch.distributed` that is called, on any thread."""
    calls = []

    def spy_on(name, function):
        return lambda *args, **options: calls.append(name) or function(*args, **options)

    with ExitStack() as stack:
        for name, function in inspect.getmembers(dist, inspect.isfunction):
            stack.enter_context(patch.object(dist, name, spy_on(name, function)))
        yield calls
