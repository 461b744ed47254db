"""The state that a table of raw ids has beside its rows, and how it goes to another plan."""
