"""What a plan is made for: tables, a topology, constraints and measured traffic, gathered in a `Job`."""
