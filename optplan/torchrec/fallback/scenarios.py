"""Compares two plans under the traffic that a job might have, where it did not say."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from optplan.models.common.arrays import Flags, Floats
from optplan.models.costs.pricing import price
from optplan.models.costs.registry import cost_model_of
from optplan.plan import Plan
from optplan.torchrec.reading.default_traffic import Guesses

_DRAWS = 16  # for each share
_MULTI_HOT_SHARES = (0.03, 0.1, 0.3, 1.0)
_LONGEST_BAG = 200  # the most in any of the shipped workloads
_BATCH_SIZE_FACTORS = (1, 4, 16, 64)


def is_never_slower(plan: Plan, baseline: Plan, guesses: Guesses) -> bool:
    """Tries seeded draws, in which a few or all of the unknown tables get long bags, and an unknown batch is larger."""
    model = copy.copy(cost_model_of(plan.job))
    given = model.table_columns
    is_unknown = np.isin([table.name for table in plan.job.tables], guesses.tables)
    for draw, lengths in enumerate(_bag_lengths(is_unknown)):
        size = _BATCH_SIZE_FACTORS[draw % len(_BATCH_SIZE_FACTORS)] if guesses.batch_size else 1
        ids, bags = given.ids * lengths * size, given.bags * size
        model.table_columns = replace(
            given, ids=ids, bags=bags, outputs=np.where(given.pooled, given.outputs * size, ids)
        )
        if price(model, plan.placements).critical_path_ms > price(model, baseline.placements).critical_path_ms:
            return False
    return True


def _bag_lengths(is_unknown: Flags) -> Iterator[Floats]:
    random, count = np.random.default_rng(0), len(is_unknown)
    yield from [np.ones(count)] * len(_BATCH_SIZE_FACTORS)
    for share in np.repeat(_MULTI_HOT_SHARES, _DRAWS) if is_unknown.any() else ():
        yield np.where(is_unknown & (random.random(count) < share), _LONGEST_BAG ** random.random(count), 1.0)
