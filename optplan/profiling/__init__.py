"""Measures sample batches, in bounded memory, for `optimize(..., profile=)`."""

from optplan.models.inputs.profile import MissCurve, Profile, TableProfile
from optplan.profiling.prediction import CacheTraffic, predicted_traffic
from optplan.profiling.profiler import Profiler, save_profile

__all__ = ["CacheTraffic", "MissCurve", "Profile", "Profiler", "TableProfile", "predicted_traffic", "save_profile"]
