"""From a `Job` to a `Problem`, and from a solver's answer back to placements."""
