"""TorchRec's own plan, and when it is the better answer."""
