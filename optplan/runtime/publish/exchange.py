"""Sends named arrays from any ranks to any others."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy
import torch

from optplan.runtime.comm.ranks import Ranks

Arrays = dict[str, np.ndarray]


def swap(outgoing: Mapping[int, Arrays], ranks: Ranks, device: torch.device) -> list[Arrays]:
    """Takes the arrays for each rank, and returns those from each that sent any. Every rank must call it."""
    own = [outgoing[ranks.rank]] if ranks.rank in outgoing else []
    if ranks.size == 1:
        return own
    messages = [_encoded(outgoing.get(rank) if rank != ranks.rank else None) for rank in range(ranks.size)]
    sent, ones = [len(message) for message in messages], [1] * ranks.size
    sizes = torch.empty(ranks.size, dtype=torch.int64, device=device)
    ranks.all_to_all(sizes, torch.tensor(sent, device=device), ones, ones)
    received = sizes.tolist()
    incoming = torch.empty(sum(received), dtype=torch.uint8, device=device)
    ranks.all_to_all(incoming, torch.from_numpy(np.concatenate(messages)).to(device), received, sent)
    arrived = incoming.cpu().split_with_sizes(received)
    return own + [safetensors.numpy.load(each.numpy().tobytes()) for each in arrived if len(each)]


def _encoded(arrays: Arrays | None) -> np.ndarray:
    data = safetensors.numpy.save({key: np.ascontiguousarray(each) for key, each in arrays.items()}) if arrays else b""
    return np.frombuffer(data, np.uint8)
