"""Costs a TorchRec model's shards, by our formulas or by its own enumerator."""
