"""The integer program, built from arrays for speed, with its cuts and its symmetry breaking."""
