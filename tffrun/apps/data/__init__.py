"""Reads data sets into arrays and deals them out to clients.

Workers use the file readers, so no module here imports TensorFlow or TFF on import.
"""
