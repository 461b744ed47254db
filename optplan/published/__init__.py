"""The folder that `publish` writes: its versions and their indexes. It needs no torch."""
