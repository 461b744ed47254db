"""Writes the tables as versions in a folder, and reads those into the inference kernel."""
