"""The compiled search over candidates alone, with ranks left out. `pooled.py` says what it is for.

A resource's estimate is its mean load, plus a part of its typical piece for what packing wastes. A step changes what
is on offer, such as a collective or a size of piece, and then lets every item take the candidate that adds least.
"""

from typing import NamedTuple

import numpy as np

from optplan.models.common.arrays import Flags, Floats, Ints
from optplan.solvers.search.arrays import COST, OVERLAPPED_COST, Model, below, compiled, inlined, uniform

_PASSES = 3
_OVER_A_UNIT = 3.0  # the price of time past a whole number of units, which really costs one more unit
_STIFFNESS = 8.0  # how fast a memory's price rises as it overflows


class Pooled(NamedTuple):
    """A `Footprint` in units of the objective's scale and of a rank's memory, with what the search assumes."""

    first_entry: Ints
    resource: Ints
    mean: Floats
    piece: Floats  # zero for a piece that fills every rank, as that wastes nothing
    peak: Floats
    unit: Floats  # for each resource: all of its loads are multiples of this, or zero
    waste: Floats  # for each resource: the part of a typical piece that packing is taken to waste
    largest: Floats  # for each resource: the largest piece that any step allows
    scale: float


class Offer(NamedTuple):
    """The items' choices with their totals, and what they may choose from."""

    items: Ints
    weight: Floats  # how many of the problem's items each of these stands for
    choice: Ints
    mean: Floats
    square: Floats  # the sum of mean times piece, which over `mean` is the typical piece
    paid: Floats  # the length that each phase has in any case, or each memory's price
    limit: Floats  # the largest piece allowed in each resource
    setup_price: Floats  # what an item must pay to use each setup
    in_use: Flags
    random: np.ndarray


@compiled
def search(model: Model, pooled: Pooled, now: Offer, best: Offer, steps: int) -> float:
    """Improves `best`, with `now` to work in, and returns its estimate of the objective."""
    value = np.inf
    for step in range(steps):
        _copy(best, now)
        _settle(model, pooled, now)
        for _ in range(1 + below(now, 3) if step else 0):
            _change_offer(model, pooled, now)
        for _ in range(_PASSES):
            _choose_all(model, pooled, now)
        trial = _settle(model, pooled, now)
        if trial < value:
            value = trial
            _copy(now, best)
    return value * pooled.scale


@compiled
def follow(model: Model, pooled: Pooled, sample: Offer, everyone: Offer) -> None:
    """Lets all items choose from what a sample of them settled on."""
    _settle(model, pooled, sample)
    _settle(model, pooled, everyone)
    for resource in range(len(sample.paid)):
        everyone.paid[resource] = sample.paid[resource]
    for setup in range(len(sample.setup_price)):
        everyone.setup_price[setup] = sample.setup_price[setup]
    for _ in range(2 * _PASSES):
        _choose_all(model, pooled, everyone)


@inlined
def _copy(source: Offer, target: Offer) -> None:
    for item in range(len(source.choice)):
        target.choice[item] = source.choice[item]
    for resource in range(len(source.paid)):
        target.paid[resource] = source.paid[resource]


@inlined
def _add(pooled: Pooled, offer: Offer, candidate: int, sign: float) -> None:
    for entry in range(pooled.first_entry[candidate], pooled.first_entry[candidate + 1]):
        offer.mean[pooled.resource[entry]] += sign * pooled.mean[entry]
        offer.square[pooled.resource[entry]] += sign * pooled.mean[entry] * pooled.piece[entry]


@inlined
def _estimate(pooled: Pooled, resource: int, mean: float, square: float) -> float:
    return mean + pooled.waste[resource] * square / (mean + 1e-12)


@inlined
def _price(model: Model, pooled: Pooled, offer: Offer, resource: int, mean: float, square: float) -> float:
    """What a resource adds to the objective with these totals. A memory has an augmented Lagrangian."""
    load, paid = _estimate(pooled, resource, mean, square), offer.paid[resource]
    if resource >= model.phases:
        return (max(paid + _STIFFNESS * (load - 1), 0.0) ** 2 - paid**2) / (2 * _STIFFNESS)
    return paid + max(load - paid, 0.0) * (_OVER_A_UNIT if pooled.unit[resource] else 1.0)


@compiled
def _settle(model: Model, pooled: Pooled, offer: Offer) -> float:
    """Offers just what the choices use, and returns their estimate."""
    for resource in range(len(offer.mean)):
        offer.mean[resource] = offer.square[resource] = offer.limit[resource] = 0.0
    for setup in range(len(offer.in_use)):
        offer.in_use[setup] = False
    exposed = overlapped = penalty = 0.0
    for index in range(len(offer.choice)):
        candidate, weight = offer.choice[index], offer.weight[index]
        _add(pooled, offer, candidate, weight)
        exposed += weight * model.cost[candidate] / pooled.scale
        overlapped += weight * model.overlapped_cost[candidate] / pooled.scale
        for entry in range(pooled.first_entry[candidate], pooled.first_entry[candidate + 1]):
            offer.limit[pooled.resource[entry]] = max(offer.limit[pooled.resource[entry]], pooled.peak[entry])
        for column in range(model.setups.shape[1]):
            if model.setups[candidate, column] >= 0:
                offer.in_use[model.setups[candidate, column]] = True
    for setup in range(len(offer.in_use)):
        cost = model.setup_cost[setup] / pooled.scale
        offer.setup_price[setup] = 0.0 if offer.in_use[setup] else cost
        exposed += cost * offer.in_use[setup] * (model.setup_total[setup] == COST)
        overlapped += cost * offer.in_use[setup] * (model.setup_total[setup] == OVERLAPPED_COST)
    for resource in range(len(offer.mean)):
        if resource >= model.phases:
            over = _estimate(pooled, resource, offer.mean[resource], offer.square[resource]) - 1
            penalty += max(offer.paid[resource] * over, 0.0) + _STIFFNESS * max(over, 0.0) ** 2
        else:
            unit, peak = pooled.unit[resource], offer.limit[resource]
            length = max(peak, _estimate(pooled, resource, offer.mean[resource], offer.square[resource]))
            length = np.ceil(length / unit - 1e-6) * unit if unit else length
            offer.paid[resource] = length if unit else peak
            exposed += length * (not model.overlapped[resource])
            overlapped += length * model.overlapped[resource]
        penalty += max(offer.limit[resource] - pooled.largest[resource], 0.0)
        offer.limit[resource] = pooled.largest[resource]
    return max(exposed, overlapped - model.dense_ms / pooled.scale) + penalty


@inlined
def _change_offer(model: Model, pooled: Pooled, offer: Offer) -> None:
    """Takes a random item, and pays in advance for another of its candidates or withdraws part of its present one."""
    index = below(offer, len(offer.items))
    kind = model.item_kind[offer.items[index]]
    first, last = model.first_candidate[kind], model.first_candidate[kind + 1]
    if uniform(offer) < 0.5:
        _prepay(model, pooled, offer, first + below(offer, last - first))
    else:
        _withdraw(model, pooled, offer, offer.choice[index])


@inlined
def _prepay(model: Model, pooled: Pooled, offer: Offer, candidate: int) -> None:
    for column in range(model.setups.shape[1]):
        if model.setups[candidate, column] >= 0:
            offer.setup_price[model.setups[candidate, column]] = 0.0
    for entry in range(pooled.first_entry[candidate], pooled.first_entry[candidate + 1]):
        resource = pooled.resource[entry]
        if resource < model.phases:
            more = pooled.unit[resource] * below(offer, 1 + below(offer, 8))
            offer.paid[resource] = max(offer.paid[resource], pooled.peak[entry]) + more


@inlined
def _withdraw(model: Model, pooled: Pooled, offer: Offer, candidate: int) -> None:
    """Bans one of the candidate's setups, or shortens one of its phases, or bans pieces of its size."""
    entries = pooled.first_entry[candidate + 1] - pooled.first_entry[candidate]
    if not entries or uniform(offer) < 0.25:
        setup = model.setups[candidate, below(offer, model.setups.shape[1])]
        if setup >= 0:
            offer.setup_price[setup] = 1e3
        return
    entry = pooled.first_entry[candidate] + below(offer, entries)
    resource = pooled.resource[entry]
    if pooled.unit[resource]:
        offer.paid[resource] = max(offer.paid[resource] - pooled.unit[resource] * (1 + below(offer, 2)), 0.0)
        offer.limit[resource] = offer.paid[resource] * (1 + 1e-6)
    else:
        offer.limit[resource] = pooled.peak[entry] * (1 - 1e-6)
        if resource < model.phases:
            offer.paid[resource] = min(offer.paid[resource], offer.limit[resource])


@compiled
def _choose_all(model: Model, pooled: Pooled, offer: Offer) -> None:
    """Gives each item in turn the candidate that adds least, and then moves the memories' prices."""
    items, exposed, overlapped = len(offer.choice), 0.0, -model.dense_ms / pooled.scale
    for phase in range(model.phases):
        length = _price(model, pooled, offer, phase, offer.mean[phase], offer.square[phase])
        exposed += length * (not model.overlapped[phase])
        overlapped += length * model.overlapped[phase]
    overlap_weight = min(max(10 * overlapped / (exposed + 1e-12) - 9, 0.0), 2.0)
    start = below(offer, items)
    for turn in range(items):
        item = (start + turn) % items
        least, kind, weight = np.inf, model.item_kind[offer.items[item]], offer.weight[item]
        _add(pooled, offer, offer.choice[item], -weight)
        for candidate in range(model.first_candidate[kind], model.first_candidate[kind + 1]):
            added = _added(model, pooled, offer, candidate, weight, overlap_weight)
            if added < least:
                least, offer.choice[item] = added, candidate
        chosen = offer.choice[item]
        _add(pooled, offer, chosen, weight)
        for entry in range(pooled.first_entry[chosen], pooled.first_entry[chosen + 1]):
            if pooled.resource[entry] < model.phases:
                offer.paid[pooled.resource[entry]] = max(offer.paid[pooled.resource[entry]], pooled.peak[entry])
    for memory in range(model.phases, len(offer.mean)):
        over = _estimate(pooled, memory, offer.mean[memory], offer.square[memory]) - 1
        offer.paid[memory] = max(offer.paid[memory] + _STIFFNESS * over, 0.0)


@inlined
def _added(model: Model, pooled: Pooled, offer: Offer, candidate: int, weight: float, overlap_weight: float) -> float:
    added = weight * (model.cost[candidate] + overlap_weight * model.overlapped_cost[candidate]) / pooled.scale
    for column in range(model.setups.shape[1]):
        if model.setups[candidate, column] >= 0:
            added += offer.setup_price[model.setups[candidate, column]]
    for entry in range(pooled.first_entry[candidate], pooled.first_entry[candidate + 1]):
        resource, peak = pooled.resource[entry], pooled.peak[entry]
        mean, square = offer.mean[resource], offer.square[resource]
        before = _price(model, pooled, offer, resource, mean, square)
        mean += weight * pooled.mean[entry]
        square += weight * pooled.mean[entry] * pooled.piece[entry]
        after = _price(model, pooled, offer, resource, mean, square)
        if resource < model.phases:
            added += (max(after, peak) - before) * (overlap_weight if model.overlapped[resource] else 1.0)
        else:
            added += after - before
        added += 1e3 * (peak > offer.limit[resource]) * (1 + peak)
    return added
