"""Which tiles exist in each form of a call: dense, ragged, masked, or listed in a table."""
