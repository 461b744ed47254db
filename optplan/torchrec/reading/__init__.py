"""Reads a TorchRec model, its sharders and its constraints as a job."""
