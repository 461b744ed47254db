import gc


def pytest_collection_finish():
    """Spares the collector from walking through torch's modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
