"""Solves a `Program` through PuLP on HiGHS."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import highspy
import numpy as np
import pulp
from scipy.sparse import csr_array

from optplan.models.common.arrays import Floats
from optplan.solvers.program.program import EngineLimits, Outcome, Program, Solution

# Work is counted in simplex iterations and nodes, each weighed by the size of the program.
_WORK_PER_ITERATION, _WORK_PER_ITERATION_AND_LINE = 3e-5, 2e-8  # a line is a row or a column
_ITERATIONS_PER_NODE, _ITERATIONS_AT_THE_ROOT = 25, 500  # what else they cost, as iterations
_LIKELY_ITERATIONS = 20  # at a node. HiGHS can be stopped only by nodes, and tells its iterations afterwards.
_HEURISTICS = ("rins", "rens", "root_reduced_cost", "feasibility_jump")
_LEAN = {f"mip_heuristic_run_{name}": False for name in _HEURISTICS} | {
    "mip_heuristic_effort": 0.0,
    "mip_allow_restart": False,
    "mip_detect_symmetry": False,
    "mip_pscost_minreliable": 0,
}

_expression_of = getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)  # PuLP 4, or else 3
_OUTCOMES = {
    highspy.HighsModelStatus.kOptimal: Outcome.SOLVED,
    highspy.HighsModelStatus.kInfeasible: Outcome.INFEASIBLE,
    highspy.HighsModelStatus.kUnboundedOrInfeasible: Outcome.INFEASIBLE,  # every variable is bounded
}


def solve(program: Program, limits: EngineLimits, report: Callable[[Solution], None]) -> Solution:
    matrix = program.matrix()
    each = _WORK_PER_ITERATION + _WORK_PER_ITERATION_AND_LINE * sum(matrix.shape)

    most_nodes = limits.work / each / (_ITERATIONS_PER_NODE + _LIKELY_ITERATIONS)
    solver = pulp.HiGHS(
        msg=False,
        threads=1,
        gapRel=limits.gap,
        gapAbs=0,
        random_seed=limits.seed % 2**31,
        objective_bound=limits.cutoff,
        mip_max_nodes=int(min(1 + most_nodes, 2**31 - 1)),
        **(_LEAN if limits.lean else {}),
    )
    model = _encode(program, matrix)
    if hasattr(solver, "createAndConfigureSolver"):  # PuLP 4 does this in the next step
        solver.createAndConfigureSolver(model)
    solver.buildSolverModel(model)
    highs = model.solverModel
    highs.cbMipInterrupt += lambda event: report(
        Solution(Outcome.STOPPED, min(event.data_out.mip_dual_bound, limits.cutoff))
    )
    highs.cbMipImprovingSolution += lambda event: report(
        Solution(Outcome.STOPPED, -np.inf, np.array(event.data_out.mip_solution))
    )
    highs.run()
    info = highs.getInfo()
    iterations = _ITERATIONS_AT_THE_ROOT + info.simplex_iteration_count + _ITERATIONS_PER_NODE * info.mip_node_count
    solution = _decode(highs, limits.cutoff)
    # Within its tolerances, HiGHS may leave a variable's range.
    values = None if solution.values is None else solution.values.clip(0, program.upper)
    return replace(solution, values=values, work=each * iterations)


def _encode(program: Program, matrix: csr_array) -> Any:
    model = pulp.LpProblem("sharding", pulp.LpMinimize)
    integer = (program.whole & ~program.relaxed).tolist()
    variables = [  # PuLP orders columns by name
        model.add_variable(f"v{index:08}", 0, upper, pulp.LpInteger if integer[index] else pulp.LpContinuous)
        for index, upper in enumerate(program.upper.tolist())
    ]

    def total(indices: np.ndarray, coefficients: Floats) -> Any:
        terms = zip(map(variables.__getitem__, indices.tolist()), coefficients.tolist(), strict=True)
        return _expression_of(list(terms))

    model += total(np.arange(len(variables)), program.cost)
    for row, (limit, is_equality) in enumerate(zip(program.limit.tolist(), program.is_equality, strict=True)):
        entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
        left = total(matrix.indices[entries], matrix.data[entries])
        model += left == limit if is_equality else left <= limit
    return model


def _decode(highs: Any, cutoff: float) -> Solution:
    """Reads the result from HiGHS itself, because PuLP calls a time-out optimal and fails at a node limit."""
    info, outcome = highs.getInfo(), _OUTCOMES.get(highs.getModelStatus(), Outcome.STOPPED)
    found = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    values = np.array(highs.getSolution().col_value) if found else None
    if outcome is Outcome.INFEASIBLE and found and info.objective_function_value < cutoff:
        return Solution(Outcome.STOPPED, -np.inf, values)  # it contradicts itself, so it has proved nothing
    if outcome is Outcome.INFEASIBLE:
        return Solution(outcome, cutoff)
    if info.mip_node_count >= 0:
        bound = info.mip_dual_bound
    else:  # no variable was integer
        bound = info.objective_function_value if outcome is Outcome.SOLVED else -np.inf
    return Solution(outcome, min(bound, cutoff), values)
