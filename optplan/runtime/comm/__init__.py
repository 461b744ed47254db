"""Talking to the other ranks, and the buffers and timers that go with it."""
