"""The cases that are timed: the fixed suite, and random draws from its families."""
