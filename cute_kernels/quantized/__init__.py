"""Turns floating-point tensors into quantised operands and their scales."""
