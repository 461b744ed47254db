"""Runs a plan on FBGEMM."""
