"""Pure functions from one closed graph to another."""
