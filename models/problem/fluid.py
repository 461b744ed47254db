"""The candidates whose rows may be shared among the ranks in any proportions, and so fill what room is left."""

from typing import NamedTuple

from optplan.models.common.arrays import Floats, Ints


class Fluid(NamedTuple):
    """A rank with some share of a candidate's rows gets `fixed` and that share of `whole`.

    Both are candidates x resources. Each candidate has one piece, which spans all ranks.
    """

    candidates: Ints
    fixed: Floats
    whole: Floats
