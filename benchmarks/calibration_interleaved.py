"""A short run of `benchmarks.calibration`: enough for the interleaved model's error, but too short to judge a pick.

python -m benchmarks.calibration_interleaved machine.toml
"""

import argparse

from benchmarks.calibration import add_plan_arguments, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_plan_arguments(parser)
    parser.add_argument("--passes", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8, help="for a workload's plans in each pass")
    args = parser.parse_args()
    args.seconds, args.rounds, args.json = args.passes * args.seconds, 0, None
    run(args)


if __name__ == "__main__":
    main()
