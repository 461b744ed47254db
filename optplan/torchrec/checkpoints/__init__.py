"""TorchRec's checkpoints, read and written under any plan."""
