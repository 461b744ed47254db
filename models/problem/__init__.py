"""The arrays that solvers read. They say nothing of tables."""
