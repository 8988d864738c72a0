"""Gets each shard run exactly once, by workers that may fail."""
