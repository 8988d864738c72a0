"""What a driver and a worker say to each other. `protocol.proto` is the reference."""
