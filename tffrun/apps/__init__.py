"""What is built on the runtime, and uses it as any TFF program does."""
