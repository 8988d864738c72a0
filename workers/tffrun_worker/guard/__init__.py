"""A site's own rules: what may run here, what may leave, and the log of both."""
