"""Fits the hardware model's constants to published timings, and gives each fit's error.

    python benchmarks/fit_hardware.py COLLECTIVES.csv SEQUENCE_CALLS.csv TBE_CALLS.csv...

docs/reference/costs.md names the sources, which are not ours to ship. Their columns here are:

    collectives   gpu, op, ranks, bytes (of a rank's whole buffer), us
    sequences     kernel, cache_over_footprint, optimizer, dim, ids, distinct_ids, forward_ms, backward_ms (of an H100)
    TBE calls     trace, gpu, world_size, optimizer, element_bytes, weighted, features, bags, ids, rows, mean_width,
                  bounds_check_us, fwd_us, bwd_sort_us, bwd_rows_us, bwd_weight_grad_us
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd
from scipy.optimize import least_squares, lsq_linear

from optplan.models.common.arrays import Flags, Floats

Kernels = dict[str, list[str]]
"""The units of work that each of some timed kernels depends on."""

OPERATIONS = ["alltoall", "reduce_scatter", "all_reduce"]
NVLINK = {"a100": 300e3, "h100": 450e3, "b200": 900e3, "gb200": 900e3}  # bytes in a microsecond
HBM = {"A100-80GB": 2039e3, "A100-40GB": 1555e3, "V100": 900e3, "unstated-108SM": 2039e3, "H100": 3350e3}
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


def fit_kernels(calls: pd.DataFrame, sequences: pd.DataFrame) -> None:
    """A traced call has a time for each of its kernels, and a call of sequence tables only one for each direction."""
    calls["job"] = calls.gpu + calls.world_size.astype(str)
    calls["hbm"] = calls.gpu.map(HBM)
    calls = calls.groupby(["trace", "job", "weighted", "features", "optimizer"]).median(numeric_only=True).reset_index()
    calls = calls.assign(distinct_ids=-calls.rows * np.expm1(-calls.ids / calls.rows), vectors=calls.bags)
    fused = sequences[sequences.kernel == "fused"].assign(job="H100", hbm=HBM["H100"], bags=0, weighted=0)
    fused = fused.assign(mean_width=fused.dim, element_bytes=4, vectors=fused.ids)
    calls = pd.concat([calls, fused], ignore_index=True)
    width, ids = calls.mean_width, calls.ids
    row_bytes = width * (calls.element_bytes + 4 * calls.optimizer.map({"adagrad": 1, "adam": 2}).fillna(0))
    units = {
        "fixed us": calls.hbm,
        "id": ids,
        "bag": calls.bags,
        "column": ids * np.maximum(width, 32),
        "warp": ids * np.maximum(width / 128, 1),
        "output": calls.vectors * width * 4,
        "update": 2 * calls.distinct_ids * row_bytes,
        "weighted column": ids * np.maximum(width, 32) * calls.weighted,
    }

    def work(kernels: Kernels) -> Floats:
        return np.column_stack([units[name] / calls.hbm for names in kernels.values() for name in names])

    def fit(kernels: Kernels, total: Floats, used: Flags) -> Floats:
        """Least squares on the relative error. No byte of an update moves faster than the peak."""
        owner, names = np.array([(kernel, name) for kernel, names in kernels.items() for name in names]).T
        timings = [(work(kernels) * (owner == kernel), calls[kernel].to_numpy()) for kernel in kernels]
        timings.append((work(kernels), total))
        relative = np.concatenate([each[used & (us > 0)] / us[used & (us > 0), None] for each, us in timings])
        return lsq_linear(relative, np.ones(len(relative)), bounds=(1.0 * (names == "update"), np.inf), method="bvls").x

    # The timings cannot tell a cost for each column from one for each warp, so forward is the mean of both fits.
    checks = {"bounds_check_us": ["fixed us", "bag", "id"]}
    forward = [{"fwd_us": ["fixed us", name, "output"]} | checks for name in ("column", "warp")]
    backward = {"bwd_sort_us": ["fixed us", "id"], "bwd_rows_us": ["fixed us", "warp", "update"]}
    backward["bwd_weight_grad_us"] = ["weighted column"]
    everything, jobs = np.ones(len(calls), bool), calls.job.to_numpy()
    for fits, column in ((forward, "forward_ms"), ([backward], "backward_ms")):
        total = 1000 * calls[column].fillna(0).to_numpy()
        measured = total + calls[list(fits[0])].sum(axis=1).to_numpy()
        constants: Counter[str] = Counter()
        fitted, unseen = np.zeros((2, len(calls)))
        for kernels in fits:
            costs = fit(kernels, total, everything) / len(fits)
            keys = [f"{kernel}: {name}" for kernel, names in kernels.items() for name in names]
            constants.update(dict(zip(keys, costs.tolist(), strict=True)))
            fitted += work(kernels) @ costs
            for job in set(jobs):
                unseen += (jobs == job) * (work(kernels) @ fit(kernels, total, jobs != job)) / len(fits)
        print({key: round(value, 2) for key, value in constants.items()})
        for name, each in (("fitted", fitted), ("unseen", unseen)):
            errors = each / measured - 1
            print(
                f"  {len(calls)} calls of {len(set(jobs))} jobs, {name}: median error {np.median(abs(errors)):.0%}, "
                f"worst {abs(errors).max():.0%}, on the H100 {errors[jobs == 'H100'].round(2)}"
            )


def fit_upkeep(sequences: pd.DataFrame) -> None:
    """All that a cache with room for every row in use adds to forward counts as upkeep, though some may be misses."""
    cached = sequences[sequences.cache_over_footprint == 1]
    added_us = 1000 * (cached.forward_ms.mean() - sequences[sequences.kernel == "fused"].forward_ms.mean())
    print(f"A cache's upkeep for each id: {added_us * HBM['H100'] / cached.ids.mean():.0f}")


if __name__ == "__main__":
    fit_collectives(pd.read_csv(sys.argv[1]))
    fit_kernels(pd.concat(map(pd.read_csv, sys.argv[3:]), ignore_index=True), pd.read_csv(sys.argv[2]))
    fit_upkeep(pd.read_csv(sys.argv[2]))
