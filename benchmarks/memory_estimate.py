"""Measures the peak of real steps on seeded random jobs, as a part of what their plans estimate for buffers.

    python benchmarks/memory_estimate.py [--ranks 2 4] [--jobs 28] [--mebibytes 64] [--bag-factor 1] [--plain]

The jobs go through every sharding type and exchange, with random tables, wires and replicas. A step makes a gradient
for its outputs, prefetches the next batch and has a torch optimizer step the tables; with `--plain`, nothing is
prefetched and backward steps them. It exits 1 if any rank is above its estimate, or the fullest below two thirds of it.
"""

import argparse
import sys

from optplan.measure.step_memory import buffer_ratios, random_plan, step_peak
from optplan.runtime.launch import LocalRanks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--jobs", type=int, default=28, help="for each number of ranks")
    parser.add_argument("--mebibytes", type=float, default=64, help="of each rank's outputs")
    parser.add_argument("--bag-factor", type=float, default=1, help="multiplies the ids in a pooled bag")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true")
    args = parser.parse_args()
    highest, fullest = [], []
    for world_size in args.ranks:
        with LocalRanks(world_size) as ranks:
            for seed in range(args.first_seed, args.first_seed + args.jobs):
                plan = random_plan(seed, world_size, args.mebibytes, args.bag_factor)
                ratios, of_fullest = buffer_ratios(plan, ranks.run(step_peak, plan, not args.plain))
                highest.append(max(ratios))
                fullest.append(of_fullest)
                job, first = plan.job, plan.placements[0]
                traffic = " ".join(f"{t.pooling[0]}{t.pooling_factors[0]:g}x{t.dim}" for t in job.tables)
                each = " ".join(f"{ratio:.2f}" for ratio in ratios)
                print(
                    f"{world_size} ranks, seed {seed:2}: {first.sharding_type:17} {first.exchange:13} {job.wire} "
                    f"x{plan.replicas}  fullest {of_fullest:.2f}, each {each}  {traffic}",
                    flush=True,
                )
    print(f"Peak over estimate: at most {max(highest):.2f} on any rank, and at least {min(fullest):.2f} on the fullest")
    return int(max(highest) > 1 or min(fullest) < 2 / 3)


if __name__ == "__main__":
    sys.exit(main())
