"""Runs closed graphs in this process: client work on a worker, the rest on a driver."""
