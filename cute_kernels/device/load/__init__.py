"""Brings A and B from global memory into the stages in shared memory."""
