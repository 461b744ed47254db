"""A pretend GPU, on which the runtime takes its CUDA paths while the CPU's kernels do the work.

Tensors are marked as being on the device. Where optplan's code mixes devices, `MixedDevices` is raised, and where it
would wait for the GPU, a stall is counted. Two threads may not send on one stream, and autograd refuses a backward
after a write to what FBGEMM saves on CUDA. Other code, such as a test's reference, may do as it likes.

It says nothing about CUDA's kernels, NCCL, or races between streams. FBGEMM has no Adam for the CPU, so only
data-parallel tables can use Adam here.
"""

import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from optplan.runtime import embeddings
from optplan.runtime.comm import ranks
from optplan.runtime.training.autograd import AfterBackward
from tests.optplan.runtime import pretend_tbes

GPU = torch.device("cuda", 0)
TRAINING = "the stream that trains"

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose", "is_nonzero"}
_SIZED_BY_DATA = {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount", "argwhere"}
_COLLECTIVES = {"all_to_all_single", "all_reduce", "broadcast"}
_UNCOUNTED = {"__set__", "__delete__", "untyped_storage", "data_ptr", "size", "dim", "numel", "stride", "__len__"}


class MixedDevices(AssertionError):
    pass


class Stall(NamedTuple):
    stream: str
    operation: str
    place: str


class Stream:
    def __init__(self, device=None, name="a side stream"):
        self.name, self.device = name, GPU

    def wait_stream(self, other):
        pass

    def synchronize(self):
        _ACTIVE[-1].stalls.append(Stall(self.name, "synchronize", _caller(sys._getframe(1))))


_ACTIVE = []


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_pretend", False)


def _is_pinned(tensor):
    """A copy from pageable memory may wait for the stream, even if it is asked not to."""
    return getattr(tensor.untyped_storage(), "is_pretend_pinned", False)


def mark(values):
    """Moves tensors, with all their views, to the pretend device."""
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(values):
            tensor.untyped_storage().is_pretend = True
    return values


class PretendDevice(TorchFunctionMode):
    """`checked` is the start of the names of the modules whose code is held to a GPU's rules."""

    def __init__(self, checked="optplan."):
        super().__init__()
        self.checked, self.stalls, self._local = checked, [], threading.local()
        self._thread = threading.current_thread()

    def current_stream(self, device=None):
        return getattr(self._local, "stream", None) or Stream(name=TRAINING)

    @contextmanager
    def stream(self, stream):
        previous, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = previous

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _UNCOUNTED:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        tensors = _tensors((args, kwargs))
        inside = [is_on_gpu(tensor) for tensor in tensors]
        wanted, is_pinned = kwargs.get("device"), kwargs.pop("pin_memory", None)
        is_made_there = any(inside) if wanted is None else torch.device(wanted).type == "cuda"
        if wanted is not None and is_made_there:
            kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor", "new_tensor") and is_made_there:
            self._stall(name)
        elif name in _COLLECTIVES:
            self.require(all(inside), f"{name} of a tensor on the host, which NCCL cannot send")
            # Waiting for a collective holds up its stream, and with it the collectives of every thread that shares it.
            is_shared = threading.current_thread() is not self._thread and self.current_stream().name == TRAINING
            self.require(not is_shared, f"{name} from a second thread on the default stream, which may deadlock")
        elif any(inside):
            self._check(name, args, kwargs, [t for t, is_inside in zip(tensors, inside, strict=True) if not is_inside])
        result = function(*args, **kwargs)
        if is_pinned:
            result.untyped_storage().is_pretend_pinned = True
        if is_made_there:
            given = {tensor.untyped_storage()._cdata for tensor in tensors}
            mark([tensor for tensor in _tensors(result) if tensor.untyped_storage()._cdata not in given])
        return result

    def _attribute(self, getter, tensor):
        name, answers = getter.__self__.__name__, {"device": GPU, "is_cuda": True, "is_cpu": False}
        return answers[name] if name in answers and is_on_gpu(tensor) and self._checked_caller() else getter(tensor)

    def _move(self, name, tensor, *args, **kwargs):
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(
                *args, **{k: v for k, v in kwargs.items() if k != "copy"}
            )
            like = args[0] if args and isinstance(args[0], Tensor) else tensor
            goes_there = is_on_gpu(like) if device is None or like is not tensor else device.type == "cuda"
        else:
            dtype, non_blocking, goes_there = None, kwargs.get("non_blocking"), name == "cuda"
        crosses = goes_there != is_on_gpu(tensor)
        if crosses and not (non_blocking and goes_there and _is_pinned(tensor)):
            self._stall(name)
        result = tensor.to(dtype or tensor.dtype, copy=crosses or kwargs.get("copy", False))
        return mark(result) if goes_there else result

    def _check(self, name, args, kwargs, on_host):
        """Is called for an operation that has a tensor on the device."""
        indices = _tensors(args[1]) if name in ("__getitem__", "__setitem__") else []
        self.require(name not in ("numpy", "__array__"), "NumPy cannot read a tensor on the device")
        if name == "copy_" or (name == "__setitem__" and not indices):
            if any(each.dim() and not (kwargs.get("non_blocking") and _is_pinned(each)) for each in on_host):
                self._stall(name)
            return
        strangers = [tensor for tensor in on_host if tensor.dim() and not any(tensor is index for index in indices)]
        self.require(not strangers, f"{name} of tensors on the host and on the device")
        is_masked = any(index.dtype == torch.bool or not is_on_gpu(index) for index in indices)
        is_unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in _READS or name in _SIZED_BY_DATA or is_masked or is_unsized:
            self._stall(name)

    def require(self, condition, problem):
        if not condition and (place := self._checked_caller()):
            raise MixedDevices(f"{place}: {problem}")

    def _stall(self, operation):
        if place := self._checked_caller():
            self.stalls.append(Stall(self.current_stream().name, operation, place))

    def _checked_caller(self):
        """Where the nearest code outside torch's thin wrappers is, if that is held to the rules."""
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") in (__name__, *_WRAPPERS):
            frame = frame.f_back
        return _caller(frame) if frame.f_globals.get("__name__", "").startswith(self.checked) else None


_WRAPPERS = (
    "torch._jit_internal",
    "torch._ops",
    "torch._tensor",
    "torch.distributed.c10d_logger",
    "torch.distributed.distributed_c10d",
    "torch.functional",
    "torch.nn.functional",
    "torch.overrides",
)


@contextmanager
def pretend_device(checked="optplan."):
    """Within it, `ShardedEmbeddings` runs on the pretend device unless it is given another."""
    device = PretendDevice(checked)
    apply, run, group_like = torch.autograd.function.BackwardCFunction.apply, threading.Thread.run, ranks._group_like
    end = AfterBackward.__call__

    def backward(context, *gradients):  # autograd runs outside the mode, and so do other threads
        with device:
            return apply(context, *mark([None if each is None else each.clone() for each in gradients]))

    def after_backward(callback):
        with device:
            end(callback)

    def run_thread(thread):
        with device:
            run(thread)

    replacements = [
        (embeddings, "choose_device", lambda planned, given, ranks: torch.device(given or GPU)),
        (ranks, "_group_like", lambda *arguments: group_like(*arguments[:-1], "cpu")),
        (dist, "get_backend_config", lambda group: "cuda:nccl"),
        (dist, "all_gather_object", partial(_unseen, dist.all_gather_object)),
        (dist, "broadcast_object_list", partial(_unseen, dist.broadcast_object_list)),
        (torch.autograd.function.BackwardCFunction, "apply", backward),
        (AfterBackward, "__call__", after_backward),
        (Tensor, "record_stream", lambda tensor, _: device.require(is_on_gpu(tensor), "a host tensor has no stream")),
        (threading.Thread, "run", run_thread),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "stream", device.stream),
        (torch.cuda, "current_stream", device.current_stream),
        (torch.cuda, "synchronize", lambda _=None: device.current_stream().synchronize()),
        (torch.cuda, "set_device", lambda _: None),
        *pretend_tbes.replacements(mark, is_on_gpu),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        _ACTIVE.append(stack.enter_context(device))
        stack.callback(_ACTIVE.pop)
        yield device


def pretending(function, *args):
    """Runs a function on the pretend device. Give it to `on_ranks`."""
    with pretend_device():
        return function(*args)


def _unseen(function, *args, **options):
    with torch._C.DisableTorchFunction():
        return function(*args, **options)


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _caller(frame):
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"
