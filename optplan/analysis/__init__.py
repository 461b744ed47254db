"""Questions about finished plans: why a table is where it is, and what differs between two plans."""
