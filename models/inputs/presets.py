"""Peak figures per GPU, links one way. Sources: stas00/ml-engineering and Azure's VM pages."""

from typing import NamedTuple


class Preset(NamedTuple):
    """Memory in GB, and bandwidths in GB/s."""

    hbm: int
    hbm_bandwidth: int
    intra_host_bandwidth: int
    inter_host_bandwidth: int
    host_link_bandwidth: int
    ranks_per_host: int = 8
    hosts_per_pod: int = 1


PRESETS = {
    "a100-40": Preset(40, 1555, 300, 25, 32),
    "a100": Preset(80, 2039, 300, 25, 32),
    "h100": Preset(80, 3350, 450, 50, 63),
    "h200": Preset(141, 4800, 450, 50, 63),
    "b200": Preset(180, 8000, 900, 50, 63),
    "gb200": Preset(186, 8000, 900, 50, 450, ranks_per_host=4, hosts_per_pod=18),  # the host link is unofficial
    "mi300x": Preset(192, 5300, 448, 50, 63),
}

# In GB/s for one rank. Each range is generous, yet a usual figure that is a thousand times off falls outside it.
PLAUSIBLE_BANDWIDTHS = {
    "hbm_bandwidth": (30, 100_000),
    "ddr_bandwidth": (1, 2_000),
    "ssd_bandwidth": (0.02, 100),
    "host_link_bandwidth": (1, 4_000),
    "intra_host_bandwidth": (1, 10_000),
    "inter_host_bandwidth": (0.11, 2_000),
}
