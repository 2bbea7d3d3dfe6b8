"""Spaces, which say what tiles a product has."""
