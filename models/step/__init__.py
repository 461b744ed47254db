"""What a training step is: its phases, the perf models that fill them, and how they add up to its time."""
