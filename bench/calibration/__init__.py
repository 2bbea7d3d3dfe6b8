"""Measures many kernels on many cases, and fits the cost model's rates to the times."""
