from itertools import combinations_with_replacement

import numpy as np
import pytest

from optplan.analysis.explain import best_ranks
from optplan.analysis.explain.best_ranks import best_spots


def cost_of(places, load, piece):
    counts = np.bincount(places, minlength=load.shape[1])
    return (load + counts[:, None] * piece[:, None]).max(axis=(1, 2)).sum()


@pytest.mark.parametrize("whole_numbers", [False, True], ids=["distinct", "ties"])
def test_the_spots_are_the_best_of_all(whole_numbers):
    random = np.random.default_rng(0)
    for _ in range(150):
        resources, places, span, pieces = random.integers(1, [5, 7, 3, 5])
        load, piece = 4 * random.random((resources, places, span)), 4 * random.random((resources, span))
        if whole_numbers:
            load, piece = np.floor(load), np.floor(piece)
        room = random.integers(0, 4, places)
        costs = [
            cost_of(each, load, piece)
            for each in combinations_with_replacement(range(places), pieces)
            if (np.bincount(each, minlength=places) <= room).all()
        ]
        spots = best_spots(load, piece, load.max(axis=(1, 2)), room, pieces)
        if not costs:
            assert spots.cost == np.inf
            continue
        assert spots.proved
        assert (np.bincount(spots.places, minlength=places) <= room).all()
        assert spots.cost == pytest.approx(min(costs)) == cost_of(spots.places, load, piece)


def crossed():
    """Each place is cheap in one resource and dear in the other, so the two cheapest make a poor pair."""
    load = np.array([[10.0, 0, 11, 0, 0], [0, 10, 0, 12, 12]])[..., None]
    return load, np.full((2, 1), 12.0), load.max(axis=(1, 2)), np.ones(5, int), 2


def test_pieces_go_where_they_raise_the_same_peak():
    spots = best_spots(*crossed())
    assert (spots.places.tolist(), spots.cost, spots.proved) == ([0, 2], 35, True)


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(best_ranks, "_MOST_BRANCHES", 1)
    spots = best_spots(*crossed())
    assert spots.cost > 35
    assert not spots.proved


def test_equal_places_share_the_pieces():
    load = np.array([[0.0, 0, 0, 100]])[..., None]
    assert best_spots(load, np.ones((1, 1)), np.array([100.0]), np.full(4, 3), 3).places.tolist() == [0, 1, 2]
