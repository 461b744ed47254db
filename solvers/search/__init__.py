"""The compiled placement and local search that every solver shares."""
