"""Trains TorchRec models for a few steps, sharded or not, from the same weights and on the same batches."""

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

LEARNING_RATE = 0.1


def random_features(rows_by_feature, batch_size, seed, weighted=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 5, (len(rows_by_feature), batch_size), generator=generator)
    counts = zip(rows_by_feature.values(), lengths.sum(dim=1).tolist(), strict=True)
    ids = torch.cat([torch.randint(0, rows, (count,), generator=generator) for rows, count in counts])
    weights = torch.rand(len(ids), generator=generator) if weighted else None
    return KeyedJaggedTensor(list(rows_by_feature), ids, weights, lengths=lengths.flatten())


def shard_like(model, plan, sharders, weights):
    """The model under DistributedModelParallel, with these whole tensors as its weights."""
    sharded = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan, sharders=sharders)
    for name, tensor in sharded.state_dict().items():
        if name in weights:
            for part, place in _local_parts(tensor):
                part.detach().copy_(weights[name][place])
    return sharded


def train(model, batches, loss_of):
    """`batches[step][rank]`. Returns this rank's losses, and the whole weights afterwards."""
    rank, losses = dist.get_rank(), []
    for step in batches:
        if isinstance(model, DistributedModelParallel):
            loss = own_loss = loss_of(model, step[rank])
        else:
            each = [loss_of(model, batch) for batch in step]
            loss, own_loss = sum(each) / len(each), each[rank]
        losses.append(own_loss.detach())
        loss.backward()
        for weight in model.parameters():  # fused tables have been stepped already, and have no gradient
            if weight.grad is not None:
                weight.data -= LEARNING_RATE * weight.grad
        model.zero_grad()
    return {"losses": torch.stack(losses)} | {
        name: _whole(tensor) for name, tensor in sorted(model.state_dict().items())
    }


def largest_difference(result, expected):
    assert result.keys() == expected.keys()
    return max((result[name].double() - expected[name].double()).abs().max().item() for name in expected)


def _local_parts(tensor):
    if not isinstance(tensor, ShardedTensor):
        return [(tensor, ...)]
    return [
        (part, tuple(slice(at, at + n) for at, n in zip(place.shard_offsets, place.shard_sizes, strict=True)))
        for part, place in ((shard.tensor, shard.metadata) for shard in tensor.local_shards())
    ]


def _whole(tensor):
    if not isinstance(tensor, ShardedTensor):
        return tensor.detach().clone()
    whole = torch.zeros(tensor.size(), dtype=torch.float64)
    for part, place in _local_parts(tensor):
        whole[place] = part.detach().double()
    dist.all_reduce(whole)
    return whole
