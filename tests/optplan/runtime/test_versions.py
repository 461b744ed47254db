import pytest

from optplan.runtime.versions import problem


@pytest.mark.parametrize(
    ("torch", "fbgemm"), [("2.12.1", "1.7.0"), ("2.13.0+cpu", "1.8.0"), ("2.15.0.dev1", "2026.9.1")]
)
def test_pairs_that_work(torch, fbgemm):
    assert problem(torch, fbgemm) is None


@pytest.mark.parametrize("fbgemm", [None, "1.6.0", "1.8.0"])
def test_a_torch_that_would_do_is_left_alone(fbgemm):
    advice = problem("2.12.0+cu128", fbgemm)
    assert "pip install 'fbgemm-gpu-cpu==1.7.*'" in advice and "[cpu]" not in advice and "torch==" not in advice


def test_an_old_or_missing_torch_is_named():
    assert "torch 2.12 or later, and this is 2.11.0" in problem("2.11.0", "1.6.0")
    assert "'.[cpu]'" in problem(None, None)
