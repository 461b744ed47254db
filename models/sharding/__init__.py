"""The shapes that a table may take: candidates, placements, and whether one is legal."""
