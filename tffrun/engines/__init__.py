"""Runs a shard's clients in this process.

`shard_loop` orders the work, an engine does it, and `contract` lies between them.
"""
