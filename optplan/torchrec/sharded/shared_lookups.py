"""Lets the collections that get one batch share one lookup, and so its collectives."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from optplan.models.common.errors import InvalidInput
from optplan.runtime import ShardedEmbeddings
from optplan.runtime.inputs.batch import as_batch

Turn = tuple[str, int]
"""A collection's path, and the number of lookups that it has made before in this forward."""


@dataclass
class _Lookup:
    """`guesses` has the state of the tables of each other collection that it served, and `takers` got its batch."""

    turn: Turn
    batch: "_Snapshot"
    outputs: dict[str, Any]
    guesses: dict[str, object]
    takers: set[str] = field(default_factory=set)


class SharedLookups:
    """In a model's forward, a collection also looks up for those that got the same object after it last time.

    The first time, it looks up for all. A wrong guess costs only time, since outputs that nobody takes get no gradient.
    Two collections that once got different batches never share again, as that may depend on a rank's own data.
    No collection looks up for one of raw ids, since a wrong guess would admit and evict.

    Args:
        tables: The tables of each collection, by its path.
    """

    def __init__(self, runtime: ShardedEmbeddings, tables: Mapping[str, Collection[str]]) -> None:
        self.runtime, self.tables = runtime, tables
        self._shareable = {p for p, names in tables.items() if not any(runtime.plan.job.table(n).is_raw for n in names)}
        self._followers: dict[Turn, set[str]] = {}
        self._apart: set[tuple[Turn, str]] = set()
        self._leaders: dict[str, None] = {}  # the collections that look up for themselves, in the order of their calls
        self._scope: nn.Module | None = None
        self._made: list[_Lookup] = []
        self._called: set[str] = set()
        self._shared = 0

    def share_within(self, model: nn.Module) -> None:
        """A forward is the outermost call of a module that has several of the collections."""
        parents = Counter(
            ".".join(path.split(".")[:depth]) for path in self.tables for depth in range(path.count(".") + 1)
        )
        for module in (model.get_submodule(path) for path, collections in parents.items() if collections > 1):
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, always_call=True)

    def look_up(self, path: str, batch: Any) -> dict[str, Any]:
        """The outputs of a collection, and perhaps of others."""
        later = [each for each in self._made if path != each.turn[0] and path not in each.takers]
        same = [each for each in later if path in self._shareable and each.batch.is_of(batch)]
        self._apart.update((each.turn, path) for each in later if all(each is not other for other in same))
        is_follower = bool(same) and (same[0].turn, path) not in self._apart
        if path not in self._called:
            self._leaders = {each: None for each in [*self._leaders, path] if each != path or not is_follower}
        if is_follower:
            same[0].takers.add(path)
        if self._scope is not None:
            self._called.add(path)
        served = next((each for each in same if each.guesses.pop(path, None) == self._state(path)), None)
        if self._made:
            self._note_call(is_shared=served is not None)
        return self._look_up_anew(path, batch) if served is None else served.outputs

    def prefetch(self, paths: Collection[str], batch: Any) -> None:
        """Starts to distribute the batch that these collections will get, unless another will look up for them."""
        for path in self._leaders or list(self.tables)[:1]:
            if path in paths:
                self.runtime.prefetch(batch, self._tables_of([path, *self._guess((path, 0))]))

    def _look_up_anew(self, path: str, batch: Any) -> dict[str, Any]:
        turn = path, sum(each.turn[0] == path for each in self._made)
        guessed = self._guess(turn) if self._scope is not None else set()
        self._followers[turn], outputs = set(), None
        if guessed:
            with suppress(InvalidInput):  # the batch may not suit the others; every rank hears of that
                outputs = self.runtime.look_up(batch, self._tables_of([path, *guessed]))
        if outputs is None:
            guessed, outputs = set(), self.runtime.look_up(batch, self._tables_of([path]))
        if self._scope is not None:
            guesses = {each: self._state(each) for each in guessed}
            self._made.append(
                _Lookup(turn, _Snapshot(batch), outputs if guessed else {}, guesses, self._followers[turn])
            )
        return outputs

    def _note_call(self, is_shared: bool) -> None:
        """A rank that looks up where the others share would wait for them for ever, unless the watchdog can tell."""
        if not self.runtime.is_joining:  # a rank that has joined notes only the runtime's own calls
            self._shared += is_shared
            with self.runtime._runner.watchdog.call(f"a collection ({self._shared} shared so far; see share_lookups)"):
                pass

    def _guess(self, turn: Turn) -> set[str]:
        return self._followers.get(turn, set() if turn[1] else self._shareable - self._called - {turn[0]})

    def _tables_of(self, paths: Iterable[str]) -> list[str] | None:
        chosen = set(paths)
        tables = [name for path, names in self.tables.items() if path in chosen for name in names]
        return None if len(chosen) == len(self.tables) else tables

    def _state(self, path: str) -> object:
        """What else a collection's outputs depend on, and a forward could change between two calls."""
        parameters = self.runtime.table_parameters
        with torch._C.DisableTorchFunctionSubclass():
            tables = [(parameters[name].requires_grad, parameters[name].steps) for name in self.tables[path]]
        return torch.is_grad_enabled(), tables

    @torch._disable_dynamo
    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._scope is None or self._scope is module:  # an interrupt may have left it open
            self._scope, self._made, self._called = module, [], set()

    @torch._disable_dynamo
    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._scope is module:
            self._scope, self._made, self._called = None, [], set()


class _Snapshot:
    """Knows a batch again, unless it has been changed in place."""

    def __init__(self, batch: Any) -> None:
        self._batch, self._tensors = batch, _tensors(batch)
        self._versions = list(map(_version, self._tensors))
        # Torch counts neither NumPy's changes nor those in inference mode.
        self._copies = [(each, each.detach().clone()) for each in self._tensors if each.is_cpu or each.is_inference()]

    def is_of(self, batch: Any) -> bool:
        return (
            batch is self._batch
            and list(map(_version, _tensors(batch))) == self._versions
            and all(torch.equal(*pair) for pair in self._copies)
        )


def _tensors(given: Any) -> list[Tensor]:
    batch = as_batch(given)
    tensors = batch.ids, batch.lengths, batch.weights, *(batch.inverse_indices or {}).values()
    return [each for each in tensors if each is not None]


def _version(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
