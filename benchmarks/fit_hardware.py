"""Fits the hardware model's constants to published timings, and gives each fit's error.

    python benchmarks/fit_hardware.py COLLECTIVES.csv TBE_CALLS.csv...

docs/cost-model.md names the sources, which are not ours to ship. Their columns here are:

    collectives   gpu, op, ranks, bytes (of a rank's whole buffer), us
    TBE calls     trace, gpu, world_size, optimizer, element_bytes, weighted, features, bags, ids, rows, mean_width,
                  bounds_check_us, fwd_us, bwd_sort_us, bwd_rows_us, bwd_weight_grad_us
"""

import sys

import numpy as np
import pandas as pd
from scipy.optimize import least_squares, lsq_linear

from optplan.models.common.arrays import Flags, Floats

OPERATIONS = ["alltoall", "reduce_scatter", "all_reduce"]
NVLINK = {"a100": 300e3, "h100": 450e3, "b200": 900e3, "gb200": 900e3}  # bytes in a microsecond
HBM = {"A100-80GB": 2039e3, "A100-40GB": 1555e3, "V100": 900e3, "unstated-108SM": 2039e3}
SMALLEST_ACROSS_HOSTS = {16: 111, 32: 67, 64: 120, 128: 245, 256: 440, 1024: 1978}  # microseconds, by ranks


def fit_collectives(calls: pd.DataFrame) -> None:
    calls = calls[(calls.bytes >= 2**18) & calls.op.isin(OPERATIONS)]
    operation, ranks, link = calls.op.map(OPERATIONS.index), calls.ranks, calls.gpu.map(NVLINK)
    sent = calls.bytes * (ranks - 1) / ranks * np.where(calls.op == "all_reduce", 2, 1)

    def microseconds(constants: Floats, links: list[float]) -> Floats:
        latency, per_rank, share, few_peers = constants[:12].reshape(3, 4)[operation].T
        pace = np.interp(np.log(link), np.log(links), np.exp([*constants[12:], -constants[12:].sum()]))
        return pace * (latency + per_rank * ranks + sent * (1 + few_peers / (ranks - 1)) / link / share)

    for left_out in (["gb200"], ["a100", "gb200"], ["h100", "gb200"], ["b200", "gb200"]):
        used = ~calls.gpu.isin(left_out)
        links = sorted(set(link[used]))
        constants = least_squares(
            lambda x, used=used, links=links: np.log(microseconds(x, links) / calls.us)[used],
            [10, 1, 0.6, 0.3] * 3 + [0] * (len(links) - 1),
            loss="soft_l1",
            f_scale=0.05,
        ).x
        print(f"\nWithout {left_out}: latency, per rank, share, few peers\n{constants[:12].reshape(3, 4).round(2)}")
        print("Pace", np.exp([*constants[12:], -constants[12:].sum()]).round(2))
        print(
            abs(microseconds(constants, links) / calls.us - 1)
            .groupby([calls.gpu, calls.op])
            .median()
            .unstack()
            .round(3)
        )

    sizes, times = np.array(list(SMALLEST_ACROSS_HOSTS.items())).T
    line = least_squares(lambda x: np.log((x[0] + x[1] * sizes) / times), [50, 2]).x
    print(
        "\nAcross hosts: latency, per rank", line.round(2), "errors", ((line[0] + line[1] * sizes) / times - 1).round(2)
    )


def fit_kernels(calls: pd.DataFrame) -> None:
    calls["job"] = calls.gpu + calls.world_size.astype(str)
    calls["hbm"] = calls.gpu.map(HBM)
    calls = calls.groupby(["trace", "job", "weighted", "features", "optimizer"]).median(numeric_only=True).reset_index()
    width, ids = calls.mean_width, calls.ids
    distinct = -calls.rows * np.expm1(-ids / calls.rows)
    row_bytes = width * (calls.element_bytes + 4 * (calls.optimizer == "adagrad"))
    units = {
        "fixed us": calls.hbm,
        "id": ids,
        "bag": calls.bags,
        "column": ids * np.maximum(width, 32),
        "warp": ids * np.maximum(width / 128, 1),
        "output": calls.bags * width * 4,
        "update": 2 * distinct * row_bytes,
        "weighted column": ids * np.maximum(width, 32) * calls.weighted,
    }

    def fit(column: str, names: list[str], used: Flags) -> Floats:
        """Least squares on the relative error. No byte of an update moves faster than the peak."""
        used = used & (calls[column] > 0)
        relative = np.column_stack([units[name] / calls.hbm / calls[column].clip(lower=1) for name in names])[used]
        least = [float(name == "update") for name in names]
        return lsq_linear(relative, np.ones(used.sum()), bounds=(least, np.inf), method="bvls").x

    def predict(parts: list[tuple[str, list[str], float]], used: Flags) -> Floats:
        terms = (zip(names, weight * fit(column, names, used), strict=True) for column, names, weight in parts)
        return sum(cost * units[name] / calls.hbm for term in terms for name, cost in term)

    # The timings cannot tell a cost for each column from one for each warp, so forward is the mean of both fits.
    forward = [("fwd_us", ["fixed us", name, "output"], 0.5) for name in ("column", "warp")]
    forward += [("bounds_check_us", ["fixed us", "bag", "id"], 1.0)]
    backward = [("bwd_sort_us", ["fixed us", "id"], 1.0), ("bwd_rows_us", ["fixed us", "warp", "update"], 1.0)]
    backward += [("bwd_weight_grad_us", ["weighted column"], 1.0)]
    everything = np.ones(len(calls), bool)
    for parts in (forward, backward):
        measured = sum(calls[column] for column in {column for column, _, _ in parts})
        unseen = sum(predict(parts, calls.job != job) * (calls.job == job) for job in set(calls.job))
        for column, names, weight in parts:
            print(column, dict(zip(names, (weight * fit(column, names, everything)).round(2).tolist(), strict=True)))
        errors = [abs(each / measured - 1) for each in (predict(parts, everything), unseen)]
        print(f"  {len(calls)} calls of {calls.job.nunique()} jobs. Median and worst error:", end=" ")
        print(
            "{:.0%} and {:.0%} fitted, {:.0%} and {:.0%} unseen".format(
                *(f(e) for e in errors for f in (np.median, max))
            )
        )


if __name__ == "__main__":
    fit_collectives(pd.read_csv(sys.argv[1]))
    fit_kernels(pd.concat(map(pd.read_csv, sys.argv[2:]), ignore_index=True))
