"""The calibrated model's error, apart from any drift in the machine's speed.

    python -m benchmarks.calibration_interleaved machine.toml

The probes of a new calibration, as long as the usual one, take turns with the plans of `benchmarks.calibration`. Only
the probes are fitted. The machine file gives the bandwidths, and the costs under which the plans are picked.
"""

import argparse
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.stats import spearmanr

from benchmarks.calibration import add_plan_arguments, time_for, varied_plans
from benchmarks.calibration_workloads import scaled_job
from optplan import Topology
from optplan.models.pricing import price
from optplan.runtime.bench.timing import steady_medians
from optplan.runtime.calibration.fit import cross_validated_fit
from optplan.runtime.calibration.report import relative_errors
from optplan.runtime.calibration.session import DEFAULT_SECONDS, measure_probe
from optplan.runtime.launch import LocalRanks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_plan_arguments(parser)
    parser.add_argument("--passes", type=int, default=5, help="over all workloads")
    parser.add_argument("--seconds", type=float, default=8, help="for a workload's plans in each pass")
    args = parser.parse_args()
    topology = Topology.load(args.machine)
    jobs = {name: scaled_job(name, args) for name in args.workloads}
    plans = {name: varied_plans(job, args) for name, job in jobs.items()}
    measured: dict[str, list[list[float]]] = {name: [] for name in jobs}
    probes, spent = [], 0.0
    with LocalRanks(topology.world_size, topology.device) as ranks:
        for turn, (_, name) in enumerate(product(range(args.passes), jobs), 1):
            while spent < DEFAULT_SECONDS * turn / (args.passes * len(jobs)):
                samples, elapsed = ranks.run(measure_probe, replace(topology, calibration=None), len(probes))[0]
                probes.append(samples)
                spent += elapsed
            measured[name].append(time_for(args.seconds, jobs[name], plans[name], ranks))
    fitted = replace(topology, calibration=cross_validated_fit(probes, topology.calibration.widest_in_loop)[0])
    print("| Workload | Spearman | Median error | Modelled over measured |\n| --- | ---: | ---: | ---: |")
    for name, job in jobs.items():
        predicted = [price(replace(job, topology=fitted), plan.placements).critical_path_ms for plan in plans[name]]
        ms = steady_medians(np.transpose(measured[name])[..., None])
        error, factor = np.median(relative_errors(predicted, ms)), np.median(predicted / ms)
        print(f"| {name} | {spearmanr(predicted, ms).statistic:.2f} | {error:.1%} | {factor:.2f} |")


if __name__ == "__main__":
    main()
