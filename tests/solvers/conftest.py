import pytest

from optplan.planning.comparison import ALL_SOLVERS

HEURISTICS = ["greedy"]  # the solvers that need not prove their plans optimal


@pytest.fixture(params=ALL_SOLVERS)
def solver(request):
    return request.param


@pytest.fixture(params=[solver for solver in ALL_SOLVERS if solver not in HEURISTICS])
def exact_solver(request):
    return request.param
