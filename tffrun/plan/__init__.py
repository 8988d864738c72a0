"""The frozen types that a driver and a worker share. They need no TensorFlow."""
