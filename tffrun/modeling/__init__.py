"""Turns records into what a Keras model takes, and the model into one of TFF's."""
