"""What `bench` measured, beside the modelled figures where a model describes this machine."""

from collections import Counter
from collections.abc import Sequence

from optplan.display.text import Block, Grid, counted
from optplan.measure.bench.network import Measurement
from optplan.measure.workload import timed_dense_ms
from optplan.models.common.enums import Exchange
from optplan.models.common.units import format_bytes
from optplan.models.costs.replicas import averages
from optplan.plan import Plan


def report(plan: Plan, measured: Sequence[Measurement], real_rows: int) -> list[Block]:
    job, topology = plan.job, plan.job.topology
    rows = sum(table.rows for table in job.tables)
    choices = Counter(f"{placement.sharding_type} ({placement.compute_kernel})" for placement in plan.placements)
    timing, modelled = measured[0].embeddings, {phase.name: f"{phase.ms:.2f}" for phase in plan.phases}
    phases = [(phase.name, modelled.get(phase.name, "0.00"), f"{phase.ms:.2f}") for phase in timing.phases]
    dense_ms = timed_dense_ms(job)
    step = f"embeddings and about {dense_ms:g} ms of dense layers" if dense_ms else "embeddings"
    times = [
        (step, f"{plan.critical_path_ms + dense_ms:.2f}", f"{timing.step_ms:.2f}"),
        ("with the MLP", "", f"{measured[0].network_ms:.2f}"),
    ]
    planned = zip(plan.state_bytes, plan.price.used[topology.fast_memory], measured, strict=True)
    memory = [
        (str(rank), *map(format_bytes, (state, found.state_bytes, total, found.peak_bytes)))
        for rank, (state, total, found) in enumerate(planned)
    ]
    blocks: list[Block] = [
        f"{counted(len(job.tables), 'table')} with {rows:,} of their {real_rows:,} rows, on "
        f"{counted(topology.world_size, f'{topology.device.upper()} rank')}; batch {job.batch_size:,} per rank, "
        f"{'inference' if job.inference else job.optimizer}",
        "Plan: " + ", ".join(f"{count} {choice}" for choice, count in choices.most_common()),
        _time_grid("phase, between barriers", phases, plan),
        _time_grid("step", times, plan),
        Grid(
            ("rank", "state, modelled", "state, measured", "total, modelled", "process growth, measured"),
            ">>>>>",
            memory,
        ),
        "On a CPU, a process also grows by the code that its first step loads, which `reserved_fraction` covers.",
    ]
    if averages(job) and job.sync_every > 1:
        blocks.append(
            "A step's time is a median, so it leaves out the averaging, which `replica sync` spreads over all."
        )
    if any(placement.exchange is Exchange.DISTINCT_ROWS for placement in plan.placements):
        blocks.append("Ids here are uniform. `optplan trial` times distinct rows with your profile's repeats.")
    if topology.calibration is None:
        blocks += [
            "These times are this machine's, for a scaled-down job. They say nothing of the real cluster's.",
            "No modelled time is shown, as the model is not calibrated here: see `optplan calibrate` and --topology.",
        ]
    return blocks


def _time_grid(title: str, rows: list[tuple[str, str, str]], plan: Plan) -> Grid:
    if plan.job.topology.calibration is None:
        return Grid((title, "measured ms"), "<>", [(name, measured) for name, _, measured in rows])
    return Grid((title, f"ms, {plan.cost_model} model", "measured ms"), "<>>", rows)
