"""What all compiling through the DSL needs, for a GPU or for the host. It does not import torch."""
