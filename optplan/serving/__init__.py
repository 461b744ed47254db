"""Serves published tables in one process, on FBGEMM's inference kernel."""

from optplan.runtime.inputs.batch import Batch
from optplan.serving.tables import Tables

__all__ = ["Batch", "Tables"]
