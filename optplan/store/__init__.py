"""Keeps plans in a SQLite file, by the fingerprint of their inputs."""

from optplan.store.plan_store import PlanStore
from optplan.store.records import Entry, Record, Request

__all__ = ["Entry", "PlanStore", "Record", "Request"]
