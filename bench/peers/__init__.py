"""The libraries that we are timed against."""
