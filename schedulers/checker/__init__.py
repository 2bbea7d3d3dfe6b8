"""Runs a scheduler on the host, to plan a launch and to check the scheduler's contract."""
