import sys

import pytest


@pytest.fixture(autouse=True)
def no_figure_left_open():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(scope="session")
def on_ranks():
    """Runs a function on this many ranks. Each size of pool is started once."""
    from optplan.runtime.launch import LocalRanks
    from tests.optplan.compiling import compiling_in_turns

    pools = {}

    def run(world_size, function, *args):
        pool = pools.setdefault(world_size, LocalRanks(world_size))
        return pool.run(compiling_in_turns, function, *args, timeout=150)

    yield run
    for pool in pools.values():
        pool.close()
