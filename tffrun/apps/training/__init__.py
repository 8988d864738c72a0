"""A whole federated training job, from a data set to a run folder. See `job`."""
