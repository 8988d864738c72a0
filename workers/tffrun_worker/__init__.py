"""The server that runs on the GPU hosts."""
