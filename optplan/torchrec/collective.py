"""Runs a function on one rank for all of them."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from optplan.models.common.errors import OptplanError

T = TypeVar("T")


def on_first_rank(group: dist.ProcessGroup, function: Callable[[], T]) -> T:
    """Every rank gets the result, or the error. TorchRec's own helper leaves the others waiting after an error."""
    if dist.get_rank(group) != 0:
        result, error = pickle.loads(_broadcast(group, None))
        if error is not None:
            raise error
        return result
    try:
        result = function()
        message = pickle.dumps((result, None))
    except BaseException as error:
        _broadcast(group, pickle.dumps((None, _portable(error))))
        raise
    _broadcast(group, message)
    return result


def _broadcast(group: dist.ProcessGroup, message: bytes | None) -> Any:
    box = [message]
    if dist.get_world_size(group) > 1:
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def _portable(error: BaseException) -> BaseException:
    """The error itself, unless another process could not rebuild it."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return OptplanError(f"planning failed on rank 0: {type(error).__name__}: {error}")
