"""Plans as text, charts and an HTML report."""
