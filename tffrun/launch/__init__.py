"""Starts workers for a driver: on this machine, or on Ray."""
