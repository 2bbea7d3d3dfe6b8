"""Reads and writes the files that belong to a user."""
