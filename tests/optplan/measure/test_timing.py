import numpy as np
import pytest
import torch

from optplan.measure.clock import steady_medians, time_in_turns
from optplan.measure.steal import StealMeter


class VirtualMachine:
    """Its clock and its counters move only when it works."""

    def __init__(self, counters):
        self.counters, self.worked, self.stolen = counters, 0, 0
        self.work(700, 300)

    def work(self, ms, stolen_ms):
        self.worked, self.stolen = self.worked + ms, self.stolen + stolen_ms
        idle = 5 * self.worked
        self.counters.write_text(f"cpu  {self.worked} 0 0 {idle} 0 0 0 {self.stolen} 0 0\ncpu0 1 2 3 4 5 6 7 8 9 10\n")

    def perf_counter(self):
        return (self.worked + self.stolen) / 1000


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = VirtualMachine(tmp_path / "stat")
    monkeypatch.setattr("optplan.measure.steal._COUNTERS", machine.counters)
    monkeypatch.setattr("optplan.measure.clock.time", machine)
    return machine


def test_a_machine_that_slows_down_in_mid_round_favours_no_task():
    ms = np.full((2, 5, 3), 10.0)
    ms[:, 3:] = ms[1, 2] = 20  # plain medians would be 10 and 20
    first, second = steady_medians(ms)
    assert first == pytest.approx(second)
    assert steady_medians(ms * [[[1]], [[3]]]) == pytest.approx([first, 3 * first])


@pytest.mark.parametrize(
    ("stolen_ms_by_round", "expected_ms"),
    [
        ([0, 0, 0], 100),
        ([5, 5, 5], 105),
        ([200, 200, 0, 0, 0], 100),
        ([900, 50, 900, 60, 70, 900], 160),
    ],
)
def test_rounds_that_lose_much_to_steal_are_timed_again(machine, stolen_ms_by_round, expected_ms):
    runs, done = [ms for ms in stolen_ms_by_round for _ in range(2)], []
    [ms] = time_in_turns([lambda: machine.work(100, runs.pop(0))], 3, 1, torch.device("cpu"), done.append)
    assert ms == pytest.approx(expected_ms)
    assert not runs
    assert done == sorted(done)
    assert done[-2] < done[-1] == 1


def test_steal_is_a_part_of_the_time_wanted_since_the_meter_was_made(machine):
    meter = StealMeter()
    assert meter.read() == 0
    machine.work(30, 10)
    assert meter.read() == 0.25


@pytest.mark.parametrize("text", [None, "", "cpu 1 2 3 4\ncpu0 1 2 3 4\n"])
def test_a_system_that_does_not_count_steal_has_none(machine, text):
    machine.counters.unlink() if text is None else machine.counters.write_text(text)
    assert StealMeter().read() == 0
