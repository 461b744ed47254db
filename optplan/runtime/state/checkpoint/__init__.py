"""Checkpoints, in the format of `torch.distributed.checkpoint`, that load under any plan and world size."""
