import pytest


@pytest.fixture(params=["greedy", "lp", "cpsat", "auto"])
def solver(request):
    return request.param


@pytest.fixture(params=["lp", "cpsat", "auto"])
def exact_solver(request):
    return request.param
