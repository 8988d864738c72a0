"""Finds out what a Keras model takes and gives, and makes it a model of TFF's."""
