"""MLPerf's DLRMv4, an HSTU whose three long histories repeat few ids.

Source: mlcommons/training_results_v6.1 d5458b9f, NVIDIA/benchmarks/dlrmv4. The ids in a history and
their distinct shares are published for a batch of 1,024. The curve between and beyond those figures is ours.
"""

from optplan.models.inputs.job import Job
from optplan.models.inputs.profile import MissCurve, Profile, TableProfile
from optplan.models.inputs.table import Table
from optplan.models.inputs.topology import Topology

_BATCH_SIZE, _DIM = 1024, 512
_HISTORY = 2_690_000 / _BATCH_SIZE  # ids in a sample, which has one more for its candidate

# The rows of each table with a history, and the share of a batch's ids that are distinct.
_HISTORIES = {"item_id": (9_390_000, 0.024), "album_id": (3_370_000, 0.015), "artist_id": (1_290_000, 0.006)}
_ONE_ID = {
    "uid": 1_000_000,
    "user_x_artist": 100_000_000,
    "user_x_album": 40_000_000,
    "user_x_hour": 24_000_000,
    "item_x_hour": 40_000_000,
    "artist_x_hour": 32_000_000,
    "user_x_is_organic": 2_000_000,
    "user_x_artist_x_hour": 40_000_000,
}


def job() -> Job:
    tables = [Table(name, rows, _DIM, pooling="none") for name, rows in _ONE_ID.items()]
    profiles = []
    for name, (rows, share) in _HISTORIES.items():
        features = [f"{name}_history", f"{name}_candidate"]
        tables.append(Table(name, rows, _DIM, pooling="none", feature_names=features, pooling_factors=[_HISTORY, 1]))
        # A batch holds few users, and the next one has others. So every batch brings about as many new rows.
        profiles.append(TableProfile(name, rows, miss_curves=[MissCurve([0, 1], [1, share])]))
    return Job(Topology.preset("b200", 8), tables, batch_size=_BATCH_SIZE, wire="fp16", profile=Profile(profiles))
