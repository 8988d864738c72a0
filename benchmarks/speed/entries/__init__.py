"""One module for each contestant, with a `measure(job)` that yields measurements."""
