"""Compiles rounds for an H100 without one, and counts what they would launch and hold."""
