"""Compiles rounds for an H100 without one, and counts their launches and bytes."""
