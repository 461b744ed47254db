"""What `.grad` is for a sharded table: enough of a tensor for clipping, scaling and zeroing."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from torch import Tensor

from optplan.models.common.errors import OptplanError
from optplan.runtime.training.stand_ins import StandIn

_UNCHANGED = frozenset({"coalesce", "contiguous", "data", "detach", "detach_", "float"})
_IN_PLACE = frozenset({"mul_", "__imul__", "div_", "__idiv__", "__itruediv__", "zero_"})


class Keeper(Protocol):
    """Has the true gradients. Every rank must ask for `norm` and `not_finite` together."""

    def has_gradient(self, table: str) -> bool: ...
    def norm(self, table: str, order: float) -> Tensor: ...
    def not_finite(self) -> set[str]: ...
    def scale(self, table: str, factor: Tensor | float) -> None: ...
    def forget(self, tables: Collection[str]) -> None: ...


class TableGradient(StandIn):
    """Its norm is that of the table's whole gradient over all ranks, which is worked out only when it is asked for."""

    keeper: Callable[[], Keeper]

    def operate(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(function, *args)
        if name.startswith("_foreach_"):
            return _one_by_one(name.removeprefix("_foreach_"), function, args, kwargs)
        if not args or args[0] is not self:
            raise self.refusal(name)
        if name in _UNCHANGED:
            return self
        if name in _IN_PLACE:
            return self._change(name, *args[1:], **kwargs)
        if name in ("norm", "linalg_norm", "linalg_vector_norm"):
            return self._norm(name, *args[1:], **kwargs)
        if name in ("isfinite", "isinf", "isnan"):
            return function(self._norm("norm", 2).view(1, 1))
        raise self.refusal(name)

    def refusal(self, name: str) -> OptplanError:
        return OptplanError(
            f"table {self.table_name!r} is sharded, so its gradient has no values for {name}; it has a norm, and "
            "can be zeroed or scaled in place, as by clip_grad_norm_; TableSettings(max_gradient=) clamps its values"
        )

    def _change(self, name: str, number: Any = None, **others: Any) -> "TableGradient":
        if name == "zero_":
            self.keeper().forget([self.table_name])
            return self
        if others or (isinstance(number, Tensor) and (isinstance(number, StandIn) or number.numel() != 1)):
            raise self.refusal(f"{name} by more than a number")
        factor = _plain(number).detach().reshape(()).clone() if isinstance(number, Tensor) else float(number)
        self.keeper().scale(self.table_name, factor if "mul" in name else 1 / factor)
        return self

    def _norm(self, name: str, order: Any = None, dim: Any = None, *_: Any, **options: Any) -> Tensor:
        order = options.get("p", options.get("ord", order))
        is_of_matrix = name == "linalg_norm" and order not in (None, "fro")
        order = 2.0 if order in (None, "fro") else order
        if dim is not None or is_of_matrix or order == "nuc" or order <= 0:
            raise self.refusal("any norm but one of all values, of a positive order")
        return self.keeper().norm(self.table_name, float(order))


def _one_by_one(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Does a `_foreach_` operation on a list that has the gradients of tables, and perhaps ordinary ones."""
    results = []
    for index, tensor in enumerate(args[0]):
        others = [each[index] if isinstance(each, list | tuple) else each for each in args[1:]]
        if isinstance(tensor, TableGradient):
            results.append(tensor.operate(name, function, (tensor, *others), kwargs))
        else:
            results += function([tensor], *others, **kwargs) or ()
    return results


def _unscale(function: Callable[..., Any], gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """This is how a `GradScaler` unscales, and finds out whether to skip the step."""
    tables = [each for each in gradients if isinstance(each, TableGradient)]
    if others := [each for each in gradients if not isinstance(each, TableGradient)]:
        function(others, found_inf, inverse_scale)
    overflowed = {keeper: keeper.not_finite() for keeper in dict.fromkeys(each.keeper() for each in tables)}
    for each in tables:
        each._change("mul_", inverse_scale)
        if each.table_name in overflowed[each.keeper()]:
            found_inf.fill_(1)


def _plain(number: Tensor) -> Tensor:
    """Under FSDP2, a norm and the factor made from it are `DTensor`s."""
    return number.full_tensor() if hasattr(number, "full_tensor") else number
