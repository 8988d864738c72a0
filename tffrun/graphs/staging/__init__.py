"""Readies a client's graph for the compiled engine.

`cutting` makes the stages of `plan/stages.py`. The other modules serve it, or make a
stage's graph fit for XLA.
"""
