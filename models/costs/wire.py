"""How wide the ids are that travel between ranks."""

from optplan.models.inputs.job import Job


def id_bytes(job: Job) -> int:
    """The bytes of an id. A bag's length and an id's weight travel in the same message, and are as wide."""
    return 4 if max(table.rows for table in job.tables) < 2**31 else 8
