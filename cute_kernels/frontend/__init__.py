"""Checks a call's arguments, makes a plan for its signature, and launches by that plan."""
