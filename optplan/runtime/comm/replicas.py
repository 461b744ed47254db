"""The process groups of a job with replicas."""

from typing import NamedTuple

import torch

from optplan.runtime.comm.ranks import Ranks


class Replicas(NamedTuple):
    """A rank's three sets of peers. With one replica, `within` is `everyone`.

    Attributes:
        within: The ranks of its replica.
        across: The ranks that have its place in each replica, and so hold copies of its shards.
    """

    everyone: Ranks
    within: Ranks
    across: Ranks

    @classmethod
    def of(cls, everyone: Ranks, count: int, name: str, device: torch.device) -> "Replicas":
        """Every rank must call it, with a `name` that is new to their group."""
        size = everyone.size // count
        first = everyone.rank - everyone.rank % size
        within = everyone if count == 1 else everyone.some(range(first, first + size), f"{name}-within", device)
        across = everyone.some(range(everyone.rank - first, everyone.size, size), f"{name}-across", device)
        return cls(everyone, within, across)

    def all(self, value: bool | torch.Tensor, device: torch.device) -> bool:
        """Whether the value is true on every rank. It takes two small exchanges, and none among all ranks."""
        if self.everyone.size == 1:
            return bool(value)
        if device.type == "cpu":  # where torch's small operations would cost as much as the exchanges
            for ranks in (self.within, self.across):
                if ranks.size > 1:
                    ones = [1] * ranks.size
                    sent = torch.full([ranks.size], bool(value), dtype=torch.uint8, device=device)
                    ranks.all_to_all(votes := torch.empty_like(sent), sent, ones, ones)
                    value = all(votes.tolist())
            return bool(value)
        objects = value.logical_not() if isinstance(value, torch.Tensor) else torch.full([], not value, device=device)
        objections = objects.view(1).view(torch.uint8)
        return not self.across.largest(self.within.largest(objections)).item()

    def close(self) -> None:
        for ranks in self:
            ranks.close()
