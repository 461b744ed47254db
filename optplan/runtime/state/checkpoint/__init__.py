"""One writer and one loader of checkpoints, in the format of `torch.distributed.checkpoint`, under any plan."""
