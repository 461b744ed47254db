"""Compiled steps on one piece or one resource."""

import numpy as np

from optplan.solvers.search.arrays import (
    COST,
    MEAN_COST,
    MOVED,
    OVERLAPPED_COST,
    Model,
    Parameters,
    Scratch,
    State,
    below,
    inlined,
)

_FORBIDDEN = 1e300


@inlined
def choose(model: Model, state: State, candidate: int, sign: int) -> None:
    """Counts a candidate in (+1) or out (-1) of the totals. Its pieces are separate."""
    state.totals[COST] += sign * model.cost[candidate]
    state.totals[OVERLAPPED_COST] += sign * model.overlapped_cost[candidate]
    state.totals[MEAN_COST] += sign * model.mean_cost[candidate]
    state.totals[MOVED] += sign * model.moved[candidate]
    for column in range(model.setups.shape[1]):
        setup = model.setups[candidate, column]
        if setup >= 0:
            was_used = state.setup_uses[setup] > 0
            state.setup_uses[setup] += sign
            if was_used != (state.setup_uses[setup] > 0):
                state.totals[model.setup_total[setup]] += sign * model.setup_cost[setup]


@inlined
def shift(model: Model, state: State, scratch: Scratch, slot: int, start: int, sign: int) -> None:
    """Puts a slot's piece on the ranks from `start` (+1), or takes it off them (-1)."""
    item = model.slot_item[slot]
    candidate = state.choice[item]
    is_larger = slot - model.first_slot[item] < model.larger[candidate]
    for entry in range(model.first_load[candidate], model.first_load[candidate + 1]):
        resource = model.resource[entry]
        if not scratch.touched[resource]:
            scratch.touched[resource] = True
            for rank in range(state.load.shape[1]):
                scratch.saved_load[resource, rank] = state.load[resource, rank]
        amount = sign * (model.amount[entry] + model.extra[entry] if is_larger else model.amount[entry])
        row = state.load[resource, start + model.start[entry] : start + model.stop[entry]]
        for rank in range(len(row)):
            row[rank] += amount
    for stay in range(model.first_stay[candidate], model.first_stay[candidate + 1]):
        is_there = model.stay_start[stay] <= start < model.stay_stop[stay]
        if is_there and model.stay_piece[stay] == slot - model.first_slot[item]:
            state.totals[MOVED] -= sign * model.stay_kept[stay]
    state.starts[slot] = start if sign > 0 else -1
    state.stops[slot] = start + model.span[candidate] if sign > 0 else -1


@inlined
def _huber(excess: float, softness: float, half_inverse: float) -> float:
    excess = max(excess, 0.0)
    curved = min(excess, softness)
    return curved * curved * half_inverse + (excess - curved)


@inlined
def _rise(excess: float, amount: float, softness: float, half_inverse: float) -> float:
    return _huber(excess + amount, softness, half_inverse) - _huber(excess, softness, half_inverse)


@inlined
def best_start(model: Model, state: State, parameters: Parameters, scratch: Scratch, slot: int, avoid: int) -> int:
    """Where a slot's piece adds the least penalty at today's levels. Ties are broken at random."""
    item = model.slot_item[slot]
    candidate = state.choice[item]
    span, ranks = model.span[candidate], state.load.shape[1]
    if span == ranks:
        return 0
    settled = rank_of_group(model, state, item)
    if settled >= 0:
        return settled
    places, score = ranks // span, scratch.score
    is_larger = slot - model.first_slot[item] < model.larger[candidate]
    for rank in range(ranks):
        score[rank] = 0.0
    if model.group_size[item] > 1:
        _score_followers(model, state, parameters, scratch, item)
    for entry in range(model.first_load[candidate], model.first_load[candidate + 1]):
        resource = model.resource[entry]
        amount = model.amount[entry] + model.extra[entry] if is_larger else model.amount[entry]
        row, level = state.load[resource], state.level[resource]
        soft, slope = parameters.softness[resource], parameters.slope[resource]
        half = 0.5 / soft
        if state.top[resource] + model.pieces[candidate] * amount < level:
            continue  # a memory with room everywhere
        if model.stop[entry] - model.start[entry] == span:  # the common case, in a form that the compiler vectorises
            for rank in range(ranks):
                score[rank] += slope * _rise(row[rank] - level, amount, soft, half)
            continue
        for first in range(0, ranks, span):
            for rank in range(first + model.start[entry], first + model.stop[entry]):
                score[rank] += slope * _rise(row[rank] - level, amount, soft, half)
    for place in range(places if span > 1 else 0):
        total = 0.0
        for rank in range(place * span, (place + 1) * span):
            total += score[rank]
        score[place] = total
    for stay in range(model.first_stay[candidate], model.first_stay[candidate + 1]):
        if model.stay_piece[stay] == slot - model.first_slot[item]:
            for place in range(model.stay_start[stay] // span, model.stay_stop[stay] // span):
                score[place] -= parameters.move_price * model.stay_kept[stay]
    if avoid >= 0:
        score[avoid // span] = _FORBIDDEN / 2
    _forbid(model, state, scratch, item, places)

    lowest = _FORBIDDEN
    for place in range(places):
        lowest = min(lowest, score[place])
    place = below(state, places)
    while score[place] > lowest:
        place = place + 1 if place + 1 < places else 0
    return place * span


@inlined
def rank_of_group(model: Model, state: State, item: int) -> int:
    """The rank of any placed item that this one must sit with, or else -1."""
    for mate in range(model.leader[item], model.leader[item] + model.group_size[item]):
        if mate != item and state.starts[model.first_slot[mate]] >= 0:
            return state.starts[model.first_slot[mate]]
    return -1


@inlined
def _score_followers(model: Model, state: State, parameters: Parameters, scratch: Scratch, item: int) -> None:
    """Adds to each rank's score the rest of this item's group, which will follow it there."""
    for resource in range(len(scratch.group_load)):
        scratch.group_load[resource] = 0.0
    for mate in range(model.leader[item], model.leader[item] + model.group_size[item]):
        candidate = state.choice[mate]
        for entry in range(model.first_load[candidate], model.first_load[candidate + 1] if mate != item else 0):
            scratch.group_load[model.resource[entry]] += model.amount[entry]
    for resource in range(len(scratch.group_load)):
        row, amount, soft = state.load[resource], scratch.group_load[resource], parameters.softness[resource]
        for rank in range(len(row)):
            rise = _rise(row[rank] - state.level[resource], amount, soft, 0.5 / soft)
            scratch.score[rank] += parameters.slope[resource] * rise


@inlined
def _forbid(model: Model, state: State, scratch: Scratch, item: int, places: int) -> None:
    candidate = state.choice[item]
    span = model.span[candidate]
    if model.mask[candidate]:
        for place in range(places):
            if not model.masks[model.mask[candidate], place * span]:
                scratch.score[place] = _FORBIDDEN
    if model.one_host[candidate]:
        placed = -1
        for slot in range(model.first_slot[item], model.first_slot[item + 1]):
            placed = max(placed, state.starts[slot])
        for place in range(places if placed >= 0 else 0):
            if place // model.ranks_per_host != placed // model.ranks_per_host:
                scratch.score[place] = _FORBIDDEN


@inlined
def measure(model: Model, state: State, parameters: Parameters, resource: int) -> None:
    """Brings a resource's top, level and energy up to date with its loads."""
    row, soft = state.load[resource], parameters.softness[resource]
    top = -np.inf
    for rank in range(len(row)):
        top = max(top, row[rank])
    state.top[resource] = top
    level = state.level[resource]
    if resource >= model.phases:
        penalty, half = 0.0, 0.5 / soft
        for rank in range(len(row) if top > level else 0):
            penalty += _huber(row[rank] - level, soft, half)
        state.energy[resource] = parameters.slope[resource] * penalty
        return
    # The best level is the one that the loads exceed by `soft` in all. Newton's method is exact once the set settles.
    level, previous = min(level, top - soft / len(row)), -1.0
    for _ in range(32):
        count = excess_sum = square_sum = 0.0
        for rank in range(len(row)):
            excess = max(row[rank] - level, 0.0)
            count += 1.0 if excess > 0 else 0.0
            excess_sum += excess
            square_sum += excess * excess
        if count == previous or count == 0:
            break
        level, previous = max(level + (excess_sum - soft) / count, top - soft), count
    state.level[resource] = level
    state.energy[resource] = level + square_sum / (2 * soft) + soft / (2 * len(row))
