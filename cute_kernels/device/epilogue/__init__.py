"""From a work tile's accumulators to the output in global memory."""
