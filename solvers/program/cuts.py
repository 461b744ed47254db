"""Finds the rounding cuts that are worth adding."""

import numpy as np

from optplan.models.common.arrays import Floats
from optplan.solvers.program.formulation import Cut, Formulation

_SIZES_TRIED = 60
_CUTS_PER_RESOURCE = 4
_LEAST_VIOLATION = 1e-4
_LEAST_UNIT = 5e-4
_CELL_CUTS_PER_PHASE = 8
_LEAST_CELL_CUT = 0.05


def violated_cuts(formulation: Formulation, values: Floats) -> list[Cut]:
    """Finds the sizes at which a pooled solution's pieces do not divide over the ranks as evenly as it assumes."""
    problem, footprint, x = (
        formulation.problem,
        formulation.footprint,
        values[formulation.uses],
    )
    span = problem.candidates.span
    loads = problem.loads.take((x[problem.loads.candidate] > 1e-6) & (span[problem.loads.candidate] < problem.ranks))
    copies = x[loads.candidate] * problem.candidates.pieces[loads.candidate] * (loads.stop - loads.start)
    shared = footprint.least * x[footprint.candidate] * (span[footprint.candidate] == problem.ranks)
    base = np.bincount(footprint.resource, shared, problem.resources)
    limit = np.append(values[formulation.length] * formulation.unit[: problem.phases], problem.capacity.max(axis=1))
    cuts = []
    for resource in np.unique(loads.resource).tolist():
        own = loads.resource == resource
        largest = np.unique(loads.least[own & (loads.least > 0)])[-_SIZES_TRIED:]
        sizes = np.unique(np.concatenate([largest, largest / 2, largest / 3]))
        chunks = np.floor(loads.least[own] / sizes[:, None] * (1 + 1e-9)) @ copies[own]
        needed = base[resource] + sizes * np.ceil(chunks / problem.ranks - 1e-6)
        violation = (needed - limit[resource]) / formulation.unit[resource]
        worst = np.argsort(-violation, kind="stable")[:_CUTS_PER_RESOURCE]
        cuts += [Cut(resource, float(sizes[index])) for index in worst if violation[index] > _LEAST_VIOLATION]
    return cuts


def whole_unit_cuts(formulation: Formulation) -> list[Cut]:
    """A phase whose loads are all multiples of one unit lasts a whole number of them."""
    units = formulation.footprint.common_unit[: formulation.problem.phases]
    return [
        Cut(phase, unit) for phase, unit in enumerate(units.tolist()) if unit > _LEAST_UNIT * formulation.unit[phase]
    ]


def large_piece_cuts(formulation: Formulation) -> list[Cut]:
    """Gives a cut at the size of each large piece that sits on one rank, for use in cells of several ranks."""
    footprint, problem = formulation.footprint, formulation.problem
    large = footprint.piece * footprint.weight > _LEAST_CELL_CUT * formulation.scale
    large &= problem.candidates.span[footprint.candidate] == 1
    return [
        Cut(phase, size)
        for phase in np.unique(footprint.resource[large]).tolist()
        for size in np.unique(footprint.piece[large & (footprint.resource == phase)])[-_CELL_CUTS_PER_PHASE:].tolist()
    ]
