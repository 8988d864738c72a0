"""The driver's commands. Each module reads its own flags."""
