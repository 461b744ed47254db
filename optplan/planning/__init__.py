"""From a job to a plan: `optimize` and `compare`."""
