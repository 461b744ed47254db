"""What a calibration found, and the machine file that keeps it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import spearmanr

from optplan.display.text import Block, Grid, Printable, counted
from optplan.files.atomic import atomic_writer
from optplan.measure.steal import TOLERABLE_STEAL
from optplan.measure.timing import Timing
from optplan.models.common.enums import Device
from optplan.models.common.text_files import FilePath
from optplan.models.inputs.calibration import FORMAT_VERSION
from optplan.models.inputs.topology import Topology
from optplan.models.step.phases import Stage


class Prediction(NamedTuple):
    """A plan's times: from a fit that saw no plan of its job, and from the clock."""

    predicted: Timing
    measured: Timing


@dataclass(frozen=True, repr=False)
class Report(Printable):
    """`topology` is ready for `optimize`, and `held_out` says how well such a fit predicts unseen jobs.

    `steal` is the part of the processors' time that the host of a virtual machine gave to others meanwhile.
    """

    topology: Topology
    held_out: tuple[Prediction, ...]
    steal: float = 0.0

    @property
    def median_error(self) -> float:
        """The median error of the held-out step times, as a part of what was measured."""
        return float(np.median(relative_errors(*self._step_ms())))

    def save(self, path: FilePath) -> None:
        """Writes a TOML file for `Topology.load`, or for `topology = "FILE"` in a job file."""
        with atomic_writer(path) as file:
            file.write(f"# Measured by `optplan calibrate`. Median error on held-out plans: {self.median_error:.1%}.\n")
            file.writelines(f"{line}\n" for line in _topology_lines(self.topology))

    def _step_ms(self) -> np.ndarray:
        return np.array([[timing.step_ms for timing in prediction] for prediction in self.held_out]).T

    def _blocks(self) -> list[Block]:
        topology = self.topology
        figures = ", ".join(f"{key} {value}" for key, value in _bandwidths(topology).items())
        rows = [_error_row(name, np.array(pairs).T) for name, pairs in _by_stage(self.held_out).items()]
        warning = (
            f"Other virtual machines took {self.steal:.0%} of the processors' time, so these costs may be too high. "
            "Calibrate again when the host is quieter."
        )
        return [
            f"Timed {counted(len(self.held_out), 'plan')} on {counted(topology.world_size, 'rank')} "
            f"({topology.device}): {figures}.",
            "Each plan below was held out: it is predicted by a fit that saw no plan of its job.",
            Grid(
                ["", "median ms", "median error", "90th percentile", "Spearman"],
                "<>>>>",
                [*rows, _error_row("whole step", self._step_ms())],
            ),
            *([warning] if self.steal > TOLERABLE_STEAL else []),
        ]


def relative_errors(predicted: ArrayLike, measured: ArrayLike) -> np.ndarray:
    return np.abs(np.divide(predicted, measured) - 1)


def _by_stage(predictions: Sequence[Prediction]) -> dict[str, list[list[float]]]:
    """Predicted and measured milliseconds, with the collectives of each stage added up."""
    pairs = defaultdict(list)
    for stage in Stage:
        for prediction in predictions:
            pair = [sum(phase.ms for phase in timing.phases if phase.stage is stage) for timing in prediction]
            if pair[1]:
                pairs[stage.value].append(pair)
    return pairs


def _error_row(name: str, pairs: np.ndarray) -> list[str]:
    predicted, measured = pairs
    median, high = np.quantile(relative_errors(predicted, measured), [0.5, 0.9])
    correlation = spearmanr(predicted, measured).statistic
    return [name, f"{np.median(measured):.2f}", f"{median:.1%}", f"{high:.1%}", f"{correlation:.2f}"]


def _bandwidths(topology: Topology) -> dict[str, str]:
    """Returns the bandwidths that were measured, as text by their keys."""
    links = ["intra_host", "inter_host"] if topology.world_size > 1 else []
    keys = [f"{name}_bandwidth" for name in (*_memories(topology), *links)]
    return {key: f"{getattr(topology, key) / 1e9:g} GB/s" for key in keys}


def _memories(topology: Topology) -> list[str]:
    return ["hbm", "ddr"] if topology.device is Device.CUDA else ["ddr"]


def _topology_lines(topology: Topology) -> Iterator[str]:
    yield "[topology]"
    yield f"world_size = {topology.world_size}"
    yield f"local_world_size = {topology.local_world_size}"
    yield f'device = "{topology.device}"'
    for memory in _memories(topology):
        yield f"{memory} = {getattr(topology, memory):_}  # all the bytes that a rank has"
    yield from (f'{key} = "{value}"' for key, value in _bandwidths(topology).items())
    if (calibration := topology.calibration) is not None:
        yield f"\n[topology.calibration]\nformat_version = {FORMAT_VERSION}\ncache = {calibration.cache:_}"
        yield f"widest_in_loop = {calibration.widest_in_loop}"
        yield "\n[topology.calibration.costs]  # nanoseconds for each unit of work"
        for activity, costs in calibration.costs.items():
            yield f"{activity} = {{ {', '.join(f'{unit} = {cost!r}' for unit, cost in costs.items())} }}"
