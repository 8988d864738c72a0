"""A run with differential privacy: its budget, its encoding and the server's noise."""
