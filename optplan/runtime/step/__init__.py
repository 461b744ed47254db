"""One training step: lookups, outputs and gradients, and the prefetch of the next batch."""
