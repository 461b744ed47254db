"""Admission and eviction in plain Python, one id at a time."""

from dataclasses import dataclass

from optplan.runtime import IdStats
from optplan.runtime.comm.hashing import mixed


@dataclass
class Entry:
    slot: int
    uses: int
    forward: int
    step: int


class Policy:
    def __init__(self, slots, waiting, admit_after=1, evict="lru", max_age=None):
        self.slots, self.most_waiting = slots, waiting
        self.admit_after, self.evict, self.max_age = admit_after, evict, max_age
        self.rows, self.waiting, self.stats, self.forwards, self.steps = {}, {}, IdStats(), 0, 0

    def look_up(self, ids, held=()):
        """Returns the ids that are admitted."""
        self.forwards += 1
        for each, entry in list(self.rows.items()):
            if self.max_age and self.steps - entry.step > self.max_age and each not in held:
                del self.rows[each]
                self.stats.evicted += 1
        new, before, admitted = self._use(self.rows, set(ids)), len(self.rows), []
        unseen = self._use(self.waiting, new) if self.admit_after > 1 else []
        for each in new:
            is_due = self.admit_after == 1 or (each in self.waiting and self.waiting[each].uses >= self.admit_after)
            if is_due and self._seat(self.rows, self.slots, each, held, self.evict == "lfu"):
                self.waiting.pop(each, None)
                admitted.append(each)
        for each in unseen:
            self._seat(self.waiting, self.most_waiting, each, (), by_uses=False)
        evicted = before + len(admitted) - len(self.rows)
        self.stats += IdStats(0, len(admitted), evicted, len(new) - len(admitted))
        self.stats.used = len(self.rows)
        return admitted

    def _use(self, entries, ids):
        for entry in (entries[each] for each in ids if each in entries):
            entry.uses, entry.forward, entry.step = entry.uses + 1, self.forwards, self.steps
        return sorted((each for each in ids if each not in entries), key=lambda each: divmod(mixed(each), 2**32)[::-1])

    def _seat(self, entries, slots, new, held, by_uses):
        if len(entries) < slots:
            slot = min(set(range(slots)) - {entry.slot for entry in entries.values()})
        else:
            idle = [
                (entry.uses * by_uses, entry.forward, entry.slot, each)
                for each, entry in entries.items()
                if entry.forward < self.forwards and each not in held
            ]
            if not idle:
                return False
            slot = entries.pop(min(idle)[-1]).slot
        entries[new] = Entry(slot, 1, self.forwards, self.steps)
        return True
