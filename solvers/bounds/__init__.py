"""The ladder of relaxations that proves a bound, and the neighbourhoods that an engine searches."""
