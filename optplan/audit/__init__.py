"""Reads the statistics that TorchRec's planner logs, and prices its plan beside ours. It needs no torch."""
