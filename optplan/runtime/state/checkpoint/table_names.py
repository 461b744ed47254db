"""Finds tables by their names, where a checkpoint or a model is a `ShardedEmbeddings` and so has no paths."""

import re
from collections import defaultdict
from dataclasses import replace

from optplan.runtime.state.checkpoint.errors import refuse
from optplan.runtime.state.checkpoint.model_state import ModelState
from optplan.runtime.state.checkpoint.raw_ids import part_keys, saved_parts
from optplan.runtime.state.checkpoint.saved import Saved
from optplan.runtime.state.checkpoint.stored import Stored

_TABLE_KEY = re.compile(r"(?:(.*)\.)?(?:embedding_bags|embeddings)\.(.+)\.weight", re.DOTALL)


def under_keys_of(state: ModelState, saved: Saved, model_key: str, optimizer_key: str | None) -> Saved:
    """The same checkpoint, with only the tables that the model has, and those under the model's keys."""
    old, faults = saved.manifest, []
    weights, states = f"{old.model_key}.", f"{old.optimizer_key}.state."
    keys = [key.removeprefix(weights) for key in saved.values if key.startswith(weights)]
    by_name: dict[str, list[str]] = defaultdict(list)
    labels: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key in (key for key in keys if key.endswith(".weight")):
        for name in _names(key, old.has_only_tables):
            by_name[name].append(key)
    for key in saved.values:
        if key.startswith(states) and (found := re.fullmatch(r"(.+\.weight)\.(.+)", key[len(states) :], re.DOTALL)):
            labels[found[1]][found[2]] = saved.values[key]
    values = {key: value for key, value in saved.values.items() if not key.startswith((weights, states))}
    sources, listed = {}, set(old.tables)
    for key in [*state.tables, *state.data_parallel]:
        names = _names(key, state.has_only_tables)
        found_keys = next((by_name[name] for name in names if name in by_name), [])
        # A collection that two modules share is saved under both, and listed under the first.
        found_keys = [each for each in found_keys if each in listed] or found_keys
        if len(found_keys) != 1:
            name = (names or [key])[-1]
            faults.append(f"it has {'several tables' if found_keys else 'no table'} {name!r}")
            continue
        [sources[key]] = found_keys
        values[f"{model_key}.{key}"] = saved.values[weights + sources[key]]
        for part, value in saved_parts(saved.values, weights + sources[key]).items():
            values[part_keys(f"{model_key}.{key}")[part]] = value
        for label, value in labels.pop(sources[key], {}).items() if optimizer_key else ():
            values[f"{optimizer_key}.state.{key}.{label}"] = value
    refuse(saved.folder, faults)
    manifest = replace(
        old,
        tables=[key for key, source in sources.items() if source in listed],
        steps={key: old.steps[source] for key, source in sources.items() if source in old.steps},
        rates={key: old.rates[source] for key, source in sources.items() if source in old.rates},
        initial_rates={key: old.initial_rates[each] for key, each in sources.items() if each in old.initial_rates},
    )
    return replace(saved, values=values, manifest=manifest)


def _names(key: str, has_only_tables: bool) -> list[str]:
    """What a plan may call the table with this key. Tables that share a name are called by their paths too."""
    if has_only_tables:
        return [key.partition(".")[2].removesuffix(".weight")]
    if found := _TABLE_KEY.fullmatch(key):
        return [f"{found[1]}.{found[2]}", found[2]] if found[1] else [found[2]]
    return []
