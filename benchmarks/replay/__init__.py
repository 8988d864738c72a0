"""Runs the compiled engine where there is JAX and no TensorFlow, such as on a GPU."""
