"""Runs TensorFlow Federated programs on GPUs and on many hosts."""

from tffrun.errors import Error

__all__ = ["Error"]
