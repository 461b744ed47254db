"""Solves a `Program` through PuLP on HiGHS."""

from collections.abc import Callable
from typing import Any

import highspy
import numpy as np
import pulp
from scipy.sparse import csr_array

from optplan.models.common.arrays import Floats
from optplan.solvers.program.program import EngineLimits, Outcome, Program, Solution

# Work is counted in nodes, each weighed by the size of the matrix.
_WORK_PER_NODE_ENTRY = 3e-7
_NODE_OVERHEAD_ENTRIES = 2000
_ROOT_NODES = 40
# With thousands of fractional columns, these take many seconds that no node limit counts.
_MANY_COLUMNS = 1000
_LEAN_ROOT = dict.fromkeys(
    ["mip_heuristic_run_rins", "mip_heuristic_run_rens", "mip_heuristic_run_root_reduced_cost", "mip_allow_restart"],
    False,
)
_expression_of = getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)  # PuLP 4, or else 3
_OUTCOMES = {
    highspy.HighsModelStatus.kOptimal: Outcome.SOLVED,
    highspy.HighsModelStatus.kInfeasible: Outcome.INFEASIBLE,
    highspy.HighsModelStatus.kUnboundedOrInfeasible: Outcome.INFEASIBLE,  # every variable is bounded
}


def solve(program: Program, limits: EngineLimits, report: Callable[[Solution], None]) -> Solution:
    matrix = program.matrix()
    node_work = _WORK_PER_NODE_ENTRY * (matrix.nnz + _NODE_OVERHEAD_ENTRIES)
    solver = pulp.HiGHS(
        msg=False,
        threads=1,
        gapRel=limits.gap,
        gapAbs=0,
        mip_max_nodes=int(min(1 + limits.work / node_work, 2**31 - 1)),
        random_seed=limits.seed % 2**31,
        **(_LEAN_ROOT if program.relaxed.sum() > _MANY_COLUMNS else {}),
    )
    model = _encode(program, matrix)
    if hasattr(solver, "createAndConfigureSolver"):  # PuLP 4 does this in the next step
        solver.createAndConfigureSolver(model)
    solver.buildSolverModel(model)
    highs = model.solverModel
    highs.cbMipInterrupt += lambda event: report(Solution(Outcome.STOPPED, event.data_out.mip_dual_bound))
    highs.cbMipImprovingSolution += lambda event: report(
        Solution(Outcome.STOPPED, -np.inf, np.array(event.data_out.mip_solution))
    )
    highs.run()
    return _decode(highs, node_work)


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


def _decode(highs: Any, node_work: float) -> Solution:
    """Reads the result from HiGHS itself, because PuLP calls a time-out optimal and fails at a node limit."""
    info, outcome = highs.getInfo(), _OUTCOMES.get(highs.getModelStatus(), Outcome.STOPPED)
    if outcome is Outcome.INFEASIBLE:
        bound = np.inf
    elif info.mip_node_count >= 0:
        bound = info.mip_dual_bound
    else:  # no variable was integer
        bound = info.objective_function_value if outcome is Outcome.SOLVED else -np.inf
    found = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    values = np.array(highs.getSolution().col_value) if found else None
    return Solution(outcome, bound, values, node_work * (_ROOT_NODES + info.mip_node_count))
