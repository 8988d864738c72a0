"""Calls a graph on values, in this process.

The driver does the server's work with it, and both engines do clients' work. `caller`
is the way in. `executable` keeps graphs loaded, `recipes` and `datasets` hold a dataset
as a value, and `feeding` turns that value into what a graph reads.
"""
