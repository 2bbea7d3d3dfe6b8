"""Chooses a kernel for a problem: from the tuning file, or by rating the candidates with a cost model."""
