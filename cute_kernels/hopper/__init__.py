"""The sm_90a kernel."""
