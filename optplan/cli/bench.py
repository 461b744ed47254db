"""`optplan bench` runs a scaled-down job here, and compares the model with the clock."""

import argparse
from dataclasses import replace

from optplan.cli import options
from optplan.display.text import as_text
from optplan.models.common.enums import ComputeKernel, DataType, Device, ShardingType
from optplan.models.common.errors import InvalidInput, OptplanError
from optplan.models.common.units import parse_bytes
from optplan.models.common.validation import choice, whole_number
from optplan.models.inputs.constraints import Constraints
from optplan.models.inputs.job import Job
from optplan.models.inputs.topology import Topology
from optplan.plan import Plan

_KERNELS = (ComputeKernel.DENSE, ComputeKernel.FUSED, ComputeKernel.QUANT)
_DEFAULT_EXAMPLE = "criteo-1tb"
_DEFAULT_WORLD_SIZE = 2
_LARGEST_DEFAULT_BATCH = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_job_arguments(parser)
    parser.add_argument("--plan", metavar="PLAN.json", help="in place of a job: run this plan's scaled-down twin")
    options.add_solver_arguments(parser)
    parser.set_defaults(time_limit=2)
    parser.add_argument("--world-size", type=int, metavar="N", help=f"ranks to start (default: {_DEFAULT_WORLD_SIZE})")
    parser.add_argument("--topology", metavar="FILE", help="this machine, from `optplan calibrate`")
    parser.add_argument("--device", help="cpu or cuda (default: the topology's, or cpu)")
    parser.add_argument("--sharding-types", nargs="+", metavar="TYPE", help=f"of {', '.join(ShardingType)}")
    parser.add_argument("--kernels", nargs="+", metavar="KERNEL", help="dense or fused to train, or quant to serve")
    parser.add_argument("--dtype", help=f"of all tables: {', '.join(DataType)} (default: their own, or int8 for quant)")
    parser.add_argument("--batch-size", type=int, help=f"per rank (default: the job's, up to {_LARGEST_DEFAULT_BATCH})")
    parser.add_argument("--memory", default="256 MiB", metavar="AMOUNT", help="for all tables (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=10, help="to time (default: %(default)s)")
    parser.epilog = f"Without a job, it runs {_DEFAULT_EXAMPLE}. `--solver torchrec` uses TorchRec's own planner."


def run(args: argparse.Namespace) -> None:
    steps, topology = whole_number("--steps", args.steps, 1, 10**6), _topology(args)
    memory, kernels = parse_bytes("--memory", args.memory), _kernels(args)
    given = _given_plan(args)
    real = given.job if given else _job(args, kernels)
    from optplan.measure.bench import network, report, twin  # only now, as they import torch
    from optplan.runtime.launch import LocalRanks

    batch_size = min(real.batch_size, _LARGEST_DEFAULT_BATCH) if args.batch_size is None else args.batch_size
    with LocalRanks(topology.world_size, topology.device) as ranks:
        flags = {key: value for key, value in options.job_options(args).items() if key != "profile"}
        job = replace(twin.twin_job(real, topology, batch_size, memory), **flags)
        plan = twin.twin_plan(given, job) if given else _solve(job, kernels, args)
        measured = ranks.run(network.measure, plan, steps)
    print(as_text(report.report(plan, measured, sum(table.rows for table in real.tables))))


def _topology(args: argparse.Namespace) -> Topology:
    if args.topology is None:
        world_size = _DEFAULT_WORLD_SIZE if args.world_size is None else args.world_size
        return Topology(world_size, device=args.device or Device.CPU, warn=False)
    topology = Topology.load(args.topology)
    if args.world_size not in (None, topology.world_size) or args.device not in (None, topology.device):
        raise InvalidInput(
            f"{args.topology} is for {topology.world_size} {topology.device} ranks, and cannot be changed"
        )
    return topology


def _kernels(args: argparse.Namespace) -> list[ComputeKernel]:
    kernels = [choice("kernel", kernel, ComputeKernel) for kernel in _words(args.kernels)]
    if not set(kernels).issubset(_KERNELS):
        raise InvalidInput(f"--kernels takes {', '.join(_KERNELS)}")
    if ComputeKernel.QUANT in kernels and len(set(kernels)) > 1:
        raise InvalidInput("quant serves and the other kernels train, so --kernels cannot mix them")
    return kernels


def _words(given: list[str] | None) -> list[str]:
    return " ".join(given or ()).replace(",", " ").split()


def _given_plan(args: argparse.Namespace) -> Plan | None:
    if args.plan is None:
        return None
    if any((args.job, args.example, args.profile, args.sharding_types, args.kernels, args.dtype)):
        raise InvalidInput(
            "--plan fixes the tables, their sharding types and their kernels; give nothing else for them"
        )
    return Plan.load(args.plan)


def _job(args: argparse.Namespace, kernels: list[ComputeKernel]) -> Job:
    if args.job is None and args.example is None:
        args.example = _DEFAULT_EXAMPLE
    job = options.job_from(argparse.Namespace(job=args.job, example=args.example, profile=args.profile))
    inference = ComputeKernel.QUANT in kernels if kernels else job.inference
    dtype = args.dtype or (DataType.INT8 if inference and not job.inference else None)
    tables = [replace(table, dtype=dtype or table.dtype) for table in job.tables]
    return replace(job, tables=tuple(tables), inference=inference)


def _solve(job: Job, kernels: list[ComputeKernel], args: argparse.Namespace) -> Plan:
    allowed = Constraints(sharding_types=_words(args.sharding_types) or None, compute_kernels=kernels or None)
    job = replace(job, constraints={"*": allowed})
    if args.solver != "torchrec":
        return options.solve(job, args)
    try:
        from optplan.torchrec import stock_plan
    except ImportError as error:
        raise OptplanError(f"--solver torchrec needs TorchRec: {error}") from None
    return stock_plan(job, args.time_limit)
