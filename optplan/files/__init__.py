"""Reads job files and tables files."""

from optplan.files.job_file import read_job
from optplan.files.tables_file import read_tables

__all__ = ["read_job", "read_tables"]
