"""The charts of a plan."""
