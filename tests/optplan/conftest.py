import pytest


@pytest.fixture(scope="session")
def on_ranks():
    """Runs a function on this many ranks. Each size of pool is started once."""
    from optplan.runtime.launch import LocalRanks

    pools = {}

    def run(world_size, function, *args):
        return pools.setdefault(world_size, LocalRanks(world_size)).run(function, *args, timeout=80)

    yield run
    for pool in pools.values():
        pool.close()
