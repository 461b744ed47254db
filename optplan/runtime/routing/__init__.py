"""Who sends what to whom, worked out once from the plan."""
