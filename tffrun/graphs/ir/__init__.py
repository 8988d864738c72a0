"""Reads and builds a `GraphDef`."""
