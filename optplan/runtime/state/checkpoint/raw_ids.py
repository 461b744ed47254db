"""Reads a table of raw ids from a checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from optplan.models.common.arrays import Ints
from optplan.runtime.state.checkpoint.stored import Stored
from optplan.runtime.state.live import WEIGHT
from optplan.runtime.state.raw.table import BOUNDS, COUNTS, IDS, PARTS, WAITING


def part_keys(weights: str) -> dict[str, str]:
    """The key of each part of a table, from that of its weights."""
    return {part: weights.removesuffix(WEIGHT) + part for part in PARTS}


def saved_parts(values: Mapping[str, Stored], weights: str) -> dict[str, Stored]:
    return {part: values[key] for part, key in part_keys(weights).items() if key in values}


def id_faults(key: str, parts: Mapping[str, Stored], is_raw: bool, slots: int) -> Iterator[str]:
    """`slots` are the rows of the saved weights."""
    if bool(parts) != is_raw:
        yield f"{key!r} was saved {'without' if is_raw else 'with'} raw ids, and now has {'them' if is_raw else 'none'}"
    elif is_raw and (lacking := {BOUNDS, IDS, COUNTS} - parts.keys()):
        yield f"it lacks the {min(lacking)} of {key!r}"
    elif is_raw:
        heights = {part: (*(stored.shape or ()), 0)[0] for part, stored in parts.items()}
        fits = heights[IDS] == slots and heights[BOUNDS] == heights[COUNTS] + 1 and not heights.get(WAITING, 0) % slots
        if not fits or not all(stored.is_whole for stored in parts.values()):
            yield f"it has only some of the raw ids of {key!r}"


class SavedSource:
    """A `Source` in files. `read_values` gives the weights and states of some slots and columns."""

    is_collective = False

    def __init__(
        self, parts: Mapping[str, Stored], dim: int, read_values: Callable[[range, range], list[Tensor]]
    ) -> None:
        self._parts, self._read_values, self.dim = parts, read_values, dim
        self.heights = {part: (stored.shape or ())[0] for part, stored in parts.items()}

    def read(self, part: str, rows: range) -> Ints:
        return self._parts[part].read(rows, range((self._parts[part].shape or ())[1])).numpy()

    def values(self, slots: range, columns: Sequence[range]) -> list[list[Tensor]]:
        return [self._read_values(slots, own) for own in columns]
