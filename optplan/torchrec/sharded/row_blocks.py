"""Runs a function that fills a whole table, while only one block of the table's rows exists."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from optplan.runtime.lookups.initial_weights import key_of

# Beside those that torch tags as pointwise, these compute each element from the same element of their inputs.
_ELEMENTWISE = {
    *("alias", "clone", "copy", "detach", "to_copy", "fill", "zero", "masked_fill", "where"),
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "random", "uniform"),
}


def fill_block(fill: Callable[[Tensor], object], block: Tensor, first_row: int, rows: int, seed: str) -> None:
    """Does to `block` what `fill` would do to those rows of a table that has `rows` of them.

    Raises:
        NotImplementedError: `fill` makes a row depend on others.
    """
    with torch.no_grad(), _seeded(seed, block.device):
        if len(block) == rows:
            fill(block.normal_())  # which is how torch's embeddings start
        else:
            with _BlockMode(range(first_row, first_row + len(block)), rows, seed, block.device):
                fill(_Rows(block, range(rows)).normal_())


class _Rows(Tensor):
    """A tensor with a row for each of a `span` of the table's rows, of which `held` has those in the block.

    If `span` is a number, the tensor comes from that single row, and `held` has its shape.
    """

    held: Tensor
    span: range | int

    def __new__(cls, held: Tensor, span: range | int) -> "_Rows":
        shape = (len(span), *held.shape[1:]) if isinstance(span, range) else held.shape
        rows = Tensor._make_wrapper_subclass(cls, shape, dtype=held.dtype, device=held.device)
        rows.held, rows.span = held, span
        return rows

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            self.copy_(value)
        else:
            super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("it uses the table after it has returned")


class _BlockMode(TorchDispatchMode):
    """Each block draws random numbers of its own for its rows, and the same ones as the others for anything else."""

    def __init__(self, block: range, rows: int, seed: str, device: torch.device) -> None:
        super().__init__()
        self._block, self._table, self._device = block, range(rows), device
        self._seeds = (f"{seed}:{block.start}:{number}" for number in count())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, name = operator._schema, operator.overloadpacket.__name__.strip("_")
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        parts = [each for each in tree_leaves(given) if isinstance(each, _Rows)]
        if not parts or name.startswith("new_"):
            if len(given.get("size", ())) > 1 and given["size"][0] == len(self._table):
                return self._run(operator, given, self._table)
            return (
                operator(**tree_map_only(_Rows, lambda each: each.held, given))
                if parts
                else operator(*args, **kwargs or {})
            )

        first, refusal = parts[0], NotImplementedError(f"it uses {name} across rows")
        written = [given[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        if any(each.span != first.span for each in parts) or not all(isinstance(each, _Rows) for each in written):
            raise refusal
        if isinstance(first.span, range):
            defaults = {argument.name: argument.default_value for argument in schema.arguments}
            dims = [dim % first.dim() for dim in tree_leaves((defaults | given).get("dim")) if dim is not None]
            if name in ("select", "slice") and dims == [0]:
                return self._some_rows(first, first.span, given)
            if name == "any" and not dims:  # rejection sampling asks this, to know whether to draw again
                return first.held.any()
            is_elementwise = torch.Tag.pointwise in operator.tags or name in _ELEMENTWISE or name.endswith("_like")
            keeps_rows = min(dims) > 0 if dims else is_elementwise or given.get("size", [0])[0] == len(first.span)
            if not keeps_rows or any(each.dim() != first.dim() for each in parts):
                raise refusal
        result = self._run(operator, given, first.span, first.dim())
        if not all(isinstance(each, Tensor) for each in tree_leaves(result)):
            raise refusal
        return written[0] if len(written) == 1 else result

    def _run(self, operator: Any, given: dict[str, Any], span: range | int, dims: int | None = None) -> Any:
        """Runs an operator on the block's part of each argument."""
        held = self._held(span) if isinstance(span, range) else None

        def part_of(tensor: Tensor) -> Tensor:
            if isinstance(tensor, _Rows):
                return tensor.held
            return (
                tensor[held]
                if isinstance(span, range) and (tensor.dim(), *tensor.shape[:1]) == (dims, len(span))
                else tensor
            )

        given = tree_map_only(Tensor, part_of, given)
        if held and "size" in given:
            given["size"] = [held.stop - held.start, *given["size"][1:]]
        if "generator" in given:  # its numbers would depend on which blocks a rank holds
            given["generator"] = None
        with _seeded(next(self._seeds), self._device):
            return tree_map_only(Tensor, lambda result: _Rows(result, span), operator(**given))

    def _some_rows(self, whole: _Rows, span: range, given: dict[str, Any]) -> _Rows:
        offset = self._held(span).start
        if "index" in given:
            row = span[given["index"]]
            is_held = row in self._block
            return _Rows(
                whole.held[span.index(row) - offset] if is_held else whole.held.new_zeros(whole.shape[1:]), row
            )
        some = span[given.get("start") : given.get("end") : given.get("step")]
        held = some[self._held(some)]
        start = span.index(held[0]) - offset if held else 0
        return _Rows(whole.held[start :: given.get("step")][: len(held)], some)

    def _held(self, span: range) -> slice:
        """The places in a span of the rows that are in the block."""
        return slice(bisect_left(span, self._block.start), bisect_left(span, self._block.stop))


@contextmanager
def _seeded(seed: str, device: torch.device) -> Iterator[None]:
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(key_of(seed))
        yield
