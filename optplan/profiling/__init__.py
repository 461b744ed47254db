"""Measures sample batches, in bounded memory, for `optimize(..., profile=)`."""

from optplan.models.profile import MissCurve, Profile, TableProfile
from optplan.profiling.profiler import Profiler, save_profile

__all__ = ["MissCurve", "Profile", "Profiler", "TableProfile", "save_profile"]
