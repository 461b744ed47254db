"""The compiled loops: place items in a given order, and ruin and recreate under simulated annealing.

Compiled code cannot call `step_ms`, so `_step_ms` is its own copy of that rule.
"""

import numpy as np

from optplan.models.common.arrays import Floats, Ints
from optplan.solvers.search.arrays import (
    COST,
    MEAN_COST,
    MOST_REMOVED,
    MOVED,
    OVERLAPPED_COST,
    RESIDENTS,
    Best,
    Model,
    Parameters,
    Scratch,
    State,
    below,
    compiled,
    inlined,
    uniform,
)
from optplan.solvers.search.pieces import best_start, choose, measure, rank_of_group, shift


@compiled
def place(
    model: Model, state: State, parameters: Parameters, scratch: Scratch, order: Ints, given: Ints, ranking: Ints
) -> None:
    """Adds items to the state, as `state.choice` says, each piece at its `given` start or else at the best one.

    If `ranking` lists each kind's candidates, an item that overflows takes the first of them that does not.
    """
    for item in order:
        kind, wanted = model.item_kind[item], state.choice[item]
        fallbacks = model.first_candidate[kind + 1] - model.first_candidate[kind] if len(ranking) else 0
        for attempt in range(fallbacks + 2):
            is_fallback = 0 < attempt <= fallbacks
            candidate = ranking[model.first_candidate[kind] + attempt - 1] if is_fallback else wanted
            state.choice[item] = candidate
            first, fits = model.first_slot[item], True
            for slot in range(first, first + model.pieces[candidate]):
                start = given[slot]
                if start < 0 or rank_of_group(model, state, item) >= 0:
                    start = best_start(model, state, parameters, scratch, slot, -1)
                shift(model, state, scratch, slot, start, 1)
                for entry in range(model.first_load[candidate], model.first_load[candidate + 1]):
                    if fallbacks and model.resource[entry] >= model.phases:
                        for rank in range(start + model.start[entry], start + model.stop[entry]):
                            fits &= state.load[model.resource[entry], rank] <= 0
            if fits or attempt > fallbacks:
                break
            for slot in range(first, first + model.pieces[candidate]):
                shift(model, state, scratch, slot, state.starts[slot], -1)
        choose(model, state, state.choice[item], 1)


@compiled
def anneal(model: Model, state: State, parameters: Parameters, scratch: Scratch, best: Best, steps: int) -> int:
    """Takes steps at one temperature, and returns after how many of them the state fitted in memory."""
    for resource in range(len(state.level)):
        measure(model, state, parameters, resource)
        scratch.touched[resource] = False
    energy = _energy(model, state, parameters)
    fits = _keep_if_best(model, state, best)
    check_every = 1 + len(state.starts) // 8192  # copying a large state takes as long as many steps
    fitted = 0
    for step in range(steps):
        for entry in range(len(state.totals)):
            scratch.saved_totals[entry] = state.totals[entry]
        allowed = energy - parameters.temperature * np.log(1.0 - uniform(state))
        items, loose, avoid = _ruin(model, state, parameters, scratch, allowed)
        _recreate(model, state, parameters, scratch, loose, avoid)
        trial = _energy(model, state, parameters)
        if trial <= allowed:
            energy = trial
            for index in range(loose):
                _note_resident(state, scratch, scratch.loose[index])
            if step % check_every == 0:
                fits = _keep_if_best(model, state, best)
        else:
            _undo(model, state, scratch, items)
        for resource in range(len(state.level)):
            scratch.touched[resource] = False
        fitted += fits
    return fitted


@inlined
def _step_ms(model: Model, state: State, lengths: Floats) -> float:
    exposed, overlapped = state.totals[COST], state.totals[OVERLAPPED_COST]
    for phase in range(model.phases):
        if model.overlapped[phase]:
            overlapped += lengths[phase]
        else:
            exposed += lengths[phase]
    return max(exposed, overlapped - model.dense_ms)


@inlined
def _energy(model: Model, state: State, parameters: Parameters) -> float:
    energy = _step_ms(model, state, state.energy) + parameters.move_price * state.totals[MOVED]
    for memory in range(model.phases, len(state.energy)):
        energy += state.energy[memory]
    return energy


@inlined
def _keep_if_best(model: Model, state: State, best: Best) -> bool:
    """Returns whether the state fits in memory. With a limit on the objective, moving less counts most."""
    for memory in range(model.phases, len(state.top)):
        if state.top[memory] > 0:
            return False
    objective, moved = _step_ms(model, state, state.top), state.totals[MOVED]
    if objective > best.limit[0] or moved > best.limit[1]:
        return True
    faster = objective < best.score[0] * (1 - 1e-11)
    if best.limit[0] < np.inf:
        better = moved < best.score[1] or (moved == best.score[1] and faster)
    else:
        better = faster or (objective <= best.score[0] * (1 + 1e-11) and moved < best.score[1])
    if better:
        best.score[0], best.score[1] = objective, moved
        for item in range(len(state.choice)):
            best.choice[item] = state.choice[item]
        for slot in range(len(state.starts)):
            best.starts[slot] = state.starts[slot]
    return True


@inlined
def _busy_rank(state: State) -> int:
    """A rank above the level of some resource."""
    resources, ranks = state.load.shape
    resource, rank = below(state, resources), below(state, ranks)
    if resources and state.top[resource] > max(state.level[resource], 0.0):
        while state.load[resource, rank] <= state.level[resource]:
            rank = rank + 1 if rank + 1 < ranks else 0
    return rank


@inlined
def _any_slot(model: Model, state: State, scratch: Scratch) -> int:
    item = model.draws[below(state, len(model.draws))]
    slot = model.first_slot[item] + below(state, model.pieces[state.choice[item]])
    _note_resident(state, scratch, slot)
    return slot


@inlined
def _note_resident(state: State, scratch: Scratch, slot: int) -> None:
    span = state.stops[slot] - state.starts[slot]
    if 0 < span < state.load.shape[1]:
        scratch.residents[state.starts[slot] + below(state, span), below(state, RESIDENTS)] = slot


@inlined
def _slot_on(model: Model, state: State, scratch: Scratch, rank: int) -> int:
    """A piece on this rank if one is known, or else any."""
    for _ in range(6):
        slot = scratch.residents[rank, below(state, RESIDENTS)]
        if state.starts[slot] <= rank < state.stops[slot]:
            return slot
    return _any_slot(model, state, scratch)


@inlined
def _pick_candidate(model: Model, state: State, item: int) -> int:
    candidate, draw = model.first_candidate[model.item_kind[item]], uniform(state)
    while model.odds[candidate] < draw:
        candidate += 1
    return candidate


@inlined
def _ruin(model: Model, state: State, parameters: Parameters, scratch: Scratch, allowed: float) -> tuple[int, int, int]:
    """Takes out a few pieces, mostly from two ranks, and some of their items whole to change candidate.

    Returns how many items it saved, how many slots are loose, and a start that the first piece back must avoid.
    """
    one = _busy_rank(state) if uniform(state) < 0.5 else below(state, state.load.shape[1])
    other = below(state, state.load.shape[1])
    items = loose = 0
    avoid = -1
    for turn in range(1 + below(state, MOST_REMOVED)):
        draw = uniform(state)
        slot = _any_slot(model, state, scratch)  # always drawn, which keeps the residents fresh
        if draw > 0.2:
            slot = _slot_on(model, state, scratch, one if turn == 0 or draw < 0.5 else other)
        item = model.slot_item[slot]
        first, old = model.first_slot[item], state.choice[item]
        seen = False
        for index in range(items):
            seen |= scratch.items[index] == item
        new = _pick_candidate(model, state, item) if not seen and uniform(state) < parameters.change_odds else old
        if state.totals[MEAN_COST] + model.mean_cost[new] - model.mean_cost[old] > allowed:
            new = old  # not even perfect balance would get this accepted
        mates = model.group_size[item]
        moves_group = mates > 1 and uniform(state) * mates < 1  # so seldom that a step's cost does not grow with it
        if state.starts[slot] < 0 or (new == old and model.span[old] == state.load.shape[1]):
            continue
        if mates > 1 and new == old and not moves_group:
            continue
        if not seen:
            items = _save(model, state, scratch, items, item)
        whole = not seen and (new != old or model.one_host[old])
        if loose == 0 and not whole and uniform(state) < 0.3:
            avoid = state.starts[slot]
        for taken in range(first if whole else slot, first + model.pieces[old] if whole else slot + 1):
            shift(model, state, scratch, taken, state.starts[taken], -1)
        if new != old:
            choose(model, state, old, -1)
            choose(model, state, new, 1)
            state.choice[item] = new
        size = np.inf if avoid >= 0 and loose == 0 else model.size[new] * mates * (0.5 + uniform(state))
        for freed in range(first if whole else slot, first + model.pieces[new] if whole else slot + 1):
            loose = _queue(scratch, loose, freed, size)
        for mate in range(model.leader[item], model.leader[item] + mates if moves_group else 0):
            freed = model.first_slot[mate]
            if state.starts[freed] >= 0:
                items = _save(model, state, scratch, items, mate)
                shift(model, state, scratch, freed, state.starts[freed], -1)
                loose = _queue(scratch, loose, freed, size)
    return items, loose, avoid


@inlined
def _save(model: Model, state: State, scratch: Scratch, items: int, item: int) -> int:
    scratch.items[items], scratch.saved_choice[items] = item, state.choice[item]
    for piece in range(model.pieces[state.choice[item]]):
        scratch.saved_slots[items, piece] = state.starts[model.first_slot[item] + piece]
    return items + 1


@inlined
def _queue(scratch: Scratch, loose: int, slot: int, size: float) -> int:
    """Adds a slot to those that wait to be placed, the larger first."""
    index = loose
    while index and scratch.loose_size[index - 1] < size:
        scratch.loose[index], scratch.loose_size[index] = scratch.loose[index - 1], scratch.loose_size[index - 1]
        index -= 1
    scratch.loose[index], scratch.loose_size[index] = slot, size
    return loose + 1


@inlined
def _recreate(model: Model, state: State, parameters: Parameters, scratch: Scratch, loose: int, avoid: int) -> None:
    for index in range(loose):
        slot = scratch.loose[index]
        shift(
            model, state, scratch, slot, best_start(model, state, parameters, scratch, slot, -1 if index else avoid), 1
        )
    for resource in range(len(state.level)):
        if scratch.touched[resource]:
            scratch.saved_stats[resource, 0] = state.level[resource]
            scratch.saved_stats[resource, 1] = state.energy[resource]
            scratch.saved_stats[resource, 2] = state.top[resource]
            measure(model, state, parameters, resource)


@inlined
def _undo(model: Model, state: State, scratch: Scratch, items: int) -> None:
    for index in range(items):
        item, old = scratch.items[index], scratch.saved_choice[index]
        first, new = model.first_slot[item], state.choice[item]
        if new != old:
            choose(model, state, new, -1)
            choose(model, state, old, 1)
            state.choice[item] = old
        for piece in range(max(model.pieces[old], model.pieces[new])):
            start = scratch.saved_slots[index, piece] if piece < model.pieces[old] else -1
            state.starts[first + piece] = start
            state.stops[first + piece] = start + model.span[old] if start >= 0 else -1
    for entry in range(len(state.totals)):
        state.totals[entry] = scratch.saved_totals[entry]
    for resource in range(len(state.level)):
        if scratch.touched[resource]:
            state.level[resource] = scratch.saved_stats[resource, 0]
            state.energy[resource] = scratch.saved_stats[resource, 1]
            state.top[resource] = scratch.saved_stats[resource, 2]
            for rank in range(state.load.shape[1]):
                state.load[resource, rank] = scratch.saved_load[resource, rank]
