"""Weights and optimizer state: reading and writing them, checkpoints, and moves between plans."""
