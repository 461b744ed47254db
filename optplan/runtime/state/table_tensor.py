"""The tensor that stands for a table, or for one of its optimizer's states, in a state dict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from optplan.models.common.errors import InvalidInput
from optplan.models.common.validation import format_version
from optplan.runtime.state.blocks import LocalTable
from optplan.runtime.state.matrix import HOST, Matrix
from optplan.runtime.state.tiles import Tile, first_lacking, layout, tiles_of

aten = torch.ops.aten
PICKLE_VERSION = 1


class TableTensor(Tensor):
    """It has the whole shape, and reads and writes what this rank holds only when it is asked to.

    Slices and `detach` are views of the table, `clone` and `copy.deepcopy` copy this rank's part, and `copy_` takes
    this rank's part of what it is given. Any other operation needs a rank that holds all of it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    matrix: Matrix

    @staticmethod
    def __new__(cls: Any, matrix: Matrix, shape: Sequence[int], device: torch.device = HOST) -> "TableTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=matrix.dtype, device=device)
        tensor.matrix = matrix
        return tensor

    def __init__(self, matrix: Matrix, shape: Sequence[int], device: torch.device = HOST) -> None:
        pass

    @classmethod
    def of(cls, table: LocalTable, part: int) -> "TableTensor":
        """A table's weights, which are part 0, or a state, in the shape that TorchRec gives it."""
        shape, tiles = layout(table, part, is_flat=True)
        height, width = (*shape, 1)[:2]
        return cls(Matrix(height, width, torch.float32 if part else table.dtype, lambda: tiles), shape)

    def fault_of(self, given: Any) -> str | None:
        """Why `load` cannot load a value."""
        if type(given) in (Tensor, torch.nn.Parameter) and given.is_meta:
            return "it needs a tensor with values, not a meta one"
        if not isinstance(given, Tensor | np.ndarray):
            return f"it needs a tensor, not a {type(given).__name__}"
        if tuple(given.shape) != tuple(self.shape):
            return f"size mismatch: it has the shape {tuple(self.shape)}, and was given {tuple(given.shape)}"
        if isinstance(given, TableTensor) and given.matrix.unfilled > 0:
            return "the checkpoint that was read into it lacks some of its rows"
        if not self._is_same(given) and (tile := first_lacking(self.matrix.tiles(), self._tiles_of(given))):
            return (
                f"this rank holds rows {tile.rows.start:,} to {tile.rows.stop - 1:,}, and was not given all of those. "
                "torch.save keeps only one rank's shards, so each rank needs its own file, under the same plan; "
                "torch.distributed.checkpoint and save_checkpoint load under any plan"
            )
        return None

    def load(self, given: Any) -> None:
        """Loads this rank's part of a tensor of any kind, or of an array."""
        if not self._is_same(given):
            self.matrix.write(self._tiles_of(given))
            self.matrix.note_load(given.matrix.drift if isinstance(given, TableTensor) else 0)

    def whole(self) -> Tensor:
        return self.matrix.whole(self.device).reshape(self.shape)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.whole().numpy(force=force)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TableTensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        is_own = function in _OWN_OPERATIONS and isinstance(args[0], TableTensor)
        if is_own and (result := _OWN_OPERATIONS[function](*args, **kwargs)) is not NotImplemented:
            return result
        plain_args, plain_kwargs = tree_map_only(TableTensor, TableTensor.whole, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        names = [argument.name for argument in function._schema.arguments]
        old, new = (dict(zip(names, a, strict=False)) | k for a, k in ((args, kwargs), (plain_args, plain_kwargs)))
        for argument in function._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for target, values in zip(
                    tree_leaves(old[argument.name]), tree_leaves(new[argument.name]), strict=True
                ):
                    if isinstance(target, TableTensor):
                        target._copy_from(values)
        return result

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        self.matrix.before_save()
        chunks = self._listed([block for tile in self.matrix.tiles() for block in tile.blocks()])
        described = [TensorWriteData(chunk, TensorProperties(dtype=self.dtype), self.shape) for chunk in chunks]
        return [WriteItem(MetadataIndex(key, d.chunk.offsets), WriteItemType.SHARD, tensor_data=d) for d in described]

    def __create_chunk_list__(self) -> list[Any]:
        """These are whole shards, because torch reads all of a saved chunk for each one that it overlaps."""
        tiles = self.matrix.tiles()
        self.matrix.unfilled = sum(tile.area for tile in tiles)
        self.matrix.note_load(0)
        return self._listed(tiles)

    def __get_tensor_shard__(self, index: Any) -> "TableTensor":
        """It is a view too, since torch's writer keeps a chunk of each tensor until it has written all."""
        rows, columns = self._chunks[tuple(index.offset)]
        chunk = replace(self.matrix.view(rows, columns), folder=None)
        return TableTensor(chunk, (len(rows), len(columns))[: self.ndim])

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What one rank holds whole is saved as a plain tensor, which loads without optplan."""
        matrix = self.matrix
        if matrix.is_whole and not matrix.drift:
            return _compact(matrix.whole(self._home).reshape(self.shape)).__reduce_ex__(protocol)
        tiles = (matrix if matrix.folder is None else matrix.copied(self.dtype, HOST)).tiles()
        parts = [(tile.rows.start, tile.columns.start, _compact(tile.read())) for tile in tiles]
        return rebuild, (
            PICKLE_VERSION,
            tuple(self.shape),
            (matrix.height, matrix.width),
            self.dtype,
            parts,
            matrix.drift,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()

    @property
    def _home(self) -> torch.device:
        return self.device if self.matrix.folder is None else HOST

    def _is_same(self, other: Any) -> bool:
        return isinstance(other, TableTensor) and self.matrix.is_same(other.matrix)

    def _tiles_of(self, given: Any) -> Sequence[Tile]:
        size = self.matrix.height, self.matrix.width
        if isinstance(given, TableTensor):
            if (given.matrix.height, given.matrix.width) == size:
                return given.matrix.tiles()
            given = given.whole()
        return tiles_of(given if (*self.shape, 1, 1)[:2] == size else given.reshape(size))  # a row is no column

    def _listed(self, tiles: Sequence[Tile]) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._chunks = {(t.rows.start, t.columns.start)[: self.ndim]: (t.rows, t.columns) for t in tiles}
        sizes = {at: [len(each) for each in area[: self.ndim]] for at, area in self._chunks.items()}
        return [ChunkStorageMetadata(torch.Size(at), torch.Size(size)) for at, size in sizes.items()]

    def _slice(self, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
        if step != 1:
            return NotImplemented
        area, shape = [range(self.matrix.height), range(self.matrix.width)], list(self.shape)
        axis = dim if self.ndim == 2 else int(self.matrix.width > 1)
        area[axis] = area[axis][start:stop]
        shape[dim] = len(area[axis])
        return TableTensor(self.matrix.view(*area), shape, self.device)

    def _select(self, dim: int, index: int) -> "TableTensor":
        first, shape = range(self.shape[dim])[index], list(self.shape)
        del shape[dim]
        return TableTensor(self._slice(dim, first, first + 1).matrix, shape, self.device)

    def _copy(self, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any) -> Tensor:
        dtype, device = dtype or self.dtype, device or self._home
        if self.matrix.is_whole and not self.matrix.drift:
            return self.matrix.joined(dtype, device).view(self.shape)
        return TableTensor(self.matrix.copied(dtype, device), self.shape, device)

    def _zeros(self, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any) -> Tensor:
        device = device or self._home
        return TableTensor(self.matrix.empty_like(dtype or self.dtype, device), self.shape, device)._fill()

    def _new_empty(self, size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
        """torch stages a tensor by making one of its size, and then copying its attributes."""
        if tuple(size) != tuple(self.shape):
            return torch.empty(size, dtype=dtype or self.dtype, device=device or self.device)
        device = device or self._home
        return TableTensor(self.matrix.empty_like(dtype or self.dtype, device), size, device)

    def _copy_from(self, given: Tensor, non_blocking: bool = False) -> "TableTensor":
        given = given if given.shape == self.shape else given.expand(self.shape)
        if fault := self.fault_of(given):
            raise InvalidInput(f"cannot copy into a table: {fault}")
        if not self._is_same(given):
            self.matrix.write(self._tiles_of(given))
        return self

    def _fill(self, value: Any = 0) -> "TableTensor":
        return self._copy_from(torch.as_tensor(value, dtype=self.dtype))


_OWN_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.detach.default, aten.alias.default], lambda t: TableTensor(t.matrix, t.shape, t.device)),
    **dict.fromkeys([aten.clone.default, aten._to_copy.default], TableTensor._copy),
    **dict.fromkeys([aten.zeros_like.default, aten.empty_like.default], TableTensor._zeros),
    **dict.fromkeys([aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor], TableTensor._fill),
    aten.slice.Tensor: TableTensor._slice,
    aten.select.int: TableTensor._select,
    aten.new_empty.default: TableTensor._new_empty,
    aten.copy_.default: TableTensor._copy_from,
}


def rebuild(
    version: int,
    shape: tuple[int, ...],
    size: tuple[int, int],
    dtype: torch.dtype,
    parts: list[tuple[int, int, Tensor]],
    drift: int,
) -> TableTensor:
    """Loads one rank's part of a table. Files name this function, so it must stay here."""
    format_version(version, PICKLE_VERSION)
    tiles = [Tile.of(values, row, column) for row, column, values in parts]
    return TableTensor(Matrix(*size, dtype, lambda: tiles, None, drift), shape, parts[0][2].device if parts else HOST)


torch.serialization.add_safe_globals([rebuild])


def _compact(values: Tensor) -> Tensor:
    """`torch.save` writes all of a tensor's storage, which a shard shares with the others of its kernel."""
    values = values.contiguous()
    start = values.storage_offset() * values.itemsize
    if values.untyped_storage().nbytes() == values.nbytes:
        return values
    storage = values.untyped_storage()[start : start + values.nbytes]
    return values.new_empty(0).set_(storage, 0, values.shape, values.stride())
