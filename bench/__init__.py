"""The `cute-bench` command: check, time, tune and precompile products."""
