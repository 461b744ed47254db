import sys

import pytest


def pytest_collection_finish():
    if workers := sys.modules.get("optplan.runtime.workers"):
        workers._PRELOADED.append("tests.optplan.preloaded")


@pytest.fixture(autouse=True)
def no_figure_left_open():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(scope="session")
def on_ranks():
    """Runs a function on this many ranks. Each size of pool is started once."""
    yield from _pools()


@pytest.fixture(scope="module")
def on_fresh_ranks():
    """For peaks of memory. malloc keeps a large block resident if it came from a hole that earlier tests have left."""
    yield from _pools()


def _pools():
    from optplan.runtime.launch import LocalRanks
    from tests.optplan.compiling import compiling_in_turns

    pools = {}

    def run(world_size, function, *args):
        pool = pools.setdefault(world_size, LocalRanks(world_size))
        return pool.run(compiling_in_turns, function, *args, timeout=150)

    yield run
    for pool in pools.values():
        pool.close()
