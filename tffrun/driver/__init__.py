"""What TFF sees: contexts and an executor, and the runtime that follows plans."""
