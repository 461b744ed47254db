"""Tensors of one element that stand for a sharded table, or for its gradient, wherever torch expects a tensor."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from optplan.models.common.errors import OptplanError

# These tell nothing of a tensor's values, so their answer for one element does no harm.
_METADATA = frozenset(
    """__dir__ __len__ data_ptr dim element_size get_device is_complex is_contiguous is_floating_point is_inference
    is_shared ndimension nelement numel size storage_offset stride type untyped_storage requires_grad_
    empty_like full_like ones_like zeros_like""".split()  # noqa: SIM905
)
_AUTOGRAD = (torch.autograd.backward, torch.autograd.grad)  # which take parameters as their `inputs`
_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class StandIn(Tensor):
    """Refuses every operation that would treat its one element as the table's values, and so be silently wrong."""

    table_name: str

    @classmethod
    def of(cls, table_name: str, data: Tensor, requires_grad: bool = False) -> Self:
        made = Tensor._make_subclass(cls, data, requires_grad)
        made.table_name = table_name
        return made

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        attribute = getattr(function, "__self__", function).__name__ if name in ("__get__", "__set__") else None
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA or function in _AUTOGRAD or (attribute and attribute not in _VALUES):
                return function(*args, **kwargs)
            first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, StandIn))
            if attribute:
                name = attribute if name == "__get__" else f"an assignment to .{attribute}"
            return first.operate(name, function, args, kwargs)

    def operate(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Does an operation of which this is the first stand-in among the arguments."""
        if name in ("detach", "data"):  # `DistributedDataParallel` broadcasts this, below Python
            return StandIn.of(self.table_name, function(*args))
        raise self.refusal(name)

    def refusal(self, name: str) -> OptplanError:
        if name == "view_as" or name.endswith("_hook"):  # the first is how TorchRec finds a node to hook
            return OptplanError(
                f"table {self.table_name!r} is sharded, so its parameter takes no hook and has no {name}; call "
                "apply_optimizer_in_backward before shard, and put other hooks on the tables' outputs"
            )
        return OptplanError(
            f"table {self.table_name!r} is sharded, so its parameter has no values for {name}; use full_weight() or "
            "state_dict() to read them, load_state_dict() to set them, and weight decay to penalise them"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{type(self).__name__} of the sharded table {self.table_name!r}>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise self.refusal("pickling")

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise self.refusal("a copy")
