"""Whether a job fits at all, as arrays. This problem has no times, and in it rows may be split in any way."""

from typing import NamedTuple

from optplan.models.common.arrays import Floats, Ints


class Pieces(NamedTuple):
    """A way to hold an item: `number` pieces, which each begin at one of `starts` and take `size`, memories x span."""

    starts: Ints
    number: int
    one_host: bool
    size: Floats


class RowShards(NamedTuple):
    """A way to hold an item: any division of its `rows` among `ranks`. The sizes have an element for each memory."""

    ranks: Ints
    rows: int
    row_size: Floats
    shard_size: Floats  # what a shard that is not empty takes besides its rows
    shared: Floats  # what every rank of the cluster takes


class Pool(NamedTuple):
    """Items that count only by their total bytes. `sizes[i]` has the choices of item `i`, as choices x memories.

    They sit `together` on one of `ranks`, or else may spread over them at will and mix their choices, which relaxes
    the problem.
    """

    ranks: Ints
    sizes: list[Floats]
    together: bool


class Room(NamedTuple):
    """Hold each of the `items` in one of its ways, and each of the `pools`, within `capacity`, memories x ranks."""

    capacity: Floats
    ranks_per_host: int
    items: list[list[Pieces | RowShards]]
    pools: list[Pool]


class Filling(NamedTuple):
    """A solution of a `Room`.

    Attributes:
        items: The way of each item, and its pieces at each start or its share of the rows on each rank.
        pools: The main choice of each of a pool's items, and the pool's bytes, as memories x its ranks.
    """

    items: list[tuple[int, Floats]]
    pools: list[tuple[list[int], Floats]]
