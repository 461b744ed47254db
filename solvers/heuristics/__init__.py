"""Finds good assignments without proving anything: greedy, restarts, replanning, balancing memory and tidying."""
