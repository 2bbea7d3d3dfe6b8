"""The products as torch operators, with their gradients, and the arrays of other libraries."""
