"""A plan's modelled figures beside the measured ones."""

from collections import Counter
from collections.abc import Sequence

from optplan.display.text import Block, Grid, counted
from optplan.measure.bench.network import Measurement
from optplan.models.common.units import format_bytes
from optplan.plan import Plan


def report(plan: Plan, measured: Sequence[Measurement], real_rows: int) -> list[Block]:
    job, topology = plan.job, plan.job.topology
    rows = sum(table.rows for table in job.tables)
    choices = Counter(f"{placement.sharding_type} ({placement.compute_kernel})" for placement in plan.placements)
    timing, modelled = measured[0].embeddings, {phase.name: f"{phase.ms:.2f}" for phase in plan.phases}
    phases = [(phase.name, modelled.get(phase.name, "0.00"), f"{phase.ms:.2f}") for phase in timing.phases]
    times = [
        ("embeddings", f"{plan.critical_path_ms:.2f}", f"{timing.step_ms:.2f}"),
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
        Grid(("phase, between barriers", "modelled ms", "measured ms"), "<>>", phases),
        Grid(("step", "modelled ms", "measured ms"), "<>>", times),
        Grid(
            ("rank", "state, modelled", "state, measured", "total, modelled", "process growth, measured"),
            ">>>>>",
            memory,
        ),
    ]
    if topology.calibration is None:
        blocks.append("The model is not calibrated for this machine: see `optplan calibrate` and --topology.")
    return blocks
