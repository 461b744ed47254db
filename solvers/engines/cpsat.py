"""Solves a `Program` on OR-Tools CP-SAT.

CP-SAT takes only integers. Every rounding here loosens the program, so its bound is still a proof.
"""

from collections.abc import Callable

import numpy as np
from ortools.sat.python import cp_model

from optplan.models.common.arrays import Floats
from optplan.solvers.program.program import EngineLimits, Outcome, Program, Solution

_STEPS = 1e7  # in one unit of a fractional variable, row or objective
_DETERMINISTIC_TIME_PER_UNIT = 0.5


def solve(program: Program, limits: EngineLimits, report: Callable[[Solution], None]) -> Solution:
    steps = np.where(program.whole, 1.0, _STEPS)
    model = _encode(program, steps)
    rounded_up = program.cost[~program.whole].sum()  # each fractional variable may be a step too high

    def unscaled(bound: float) -> float:
        return (bound - rounded_up) / _STEPS

    class Reporter(cp_model.CpSolverSolutionCallback):
        def on_solution_callback(self) -> None:
            report(Solution(Outcome.STOPPED, -np.inf, np.array(list(self.response_proto.solution)) / steps))

    solver = cp_model.CpSolver()
    solver.best_bound_callback = lambda bound: report(Solution(Outcome.STOPPED, unscaled(bound)))
    solver.parameters.num_workers = 1
    solver.parameters.linearization_level = 2
    solver.parameters.random_seed = limits.seed % 2**31
    solver.parameters.relative_gap_limit = limits.gap
    solver.parameters.max_deterministic_time = limits.work * _DETERMINISTIC_TIME_PER_UNIT
    solver.parameters.catch_sigint_signal = False
    status = solver.solve(model, Reporter())
    work = solver.deterministic_time / _DETERMINISTIC_TIME_PER_UNIT
    if status == cp_model.INFEASIBLE:
        return Solution(Outcome.INFEASIBLE, np.inf, work=work)
    if status == cp_model.MODEL_INVALID:  # coefficients so far apart that sums could overflow
        return Solution(Outcome.STOPPED, -np.inf)
    values = list(solver.response_proto.solution)
    outcome = Outcome.SOLVED if status == cp_model.OPTIMAL else Outcome.STOPPED
    return Solution(outcome, unscaled(solver.best_objective_bound), np.array(values) / steps if values else None, work)


def _encode(program: Program, steps: Floats) -> cp_model.CpModel:
    model = cp_model.CpModel()
    for upper in _integers(np.ceil(program.upper * steps)):
        model.proto.variables.add().domain.extend([0, upper])
    matrix = program.matrix()
    for row, (limit, is_equality) in enumerate(zip(program.limit, program.is_equality, strict=True)):
        entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
        variables, coefficients = matrix.indices[entries], matrix.data[entries]
        if (coefficients % 1).any() or limit % 1 or not program.whole[variables].all():
            coefficients, limit = coefficients * (_STEPS / steps[variables]), np.ceil(limit * _STEPS)
        linear = model.proto.constraints.add().linear
        linear.vars.extend(variables.tolist())
        linear.coeffs.extend(_integers(np.floor(coefficients)))
        linear.domain.extend([int(limit) if is_equality else cp_model.INT_MIN, int(limit)])
    model.proto.objective.vars.extend(range(len(steps)))
    model.proto.objective.coeffs.extend(_integers(np.floor(program.cost * (_STEPS / steps))))
    return model


def _integers(values: Floats) -> list[int]:
    return np.minimum(values, 2**53).astype(np.int64).tolist()
