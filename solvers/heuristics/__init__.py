"""Finds good assignments without proving anything: greedy, restarts, replanning and tidying."""
