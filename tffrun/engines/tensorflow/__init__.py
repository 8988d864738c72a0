"""The engine that runs TFF's graphs on TensorFlow, one client at a time."""
