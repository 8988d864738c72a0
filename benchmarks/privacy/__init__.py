"""What masked sums and differential privacy cost, and whether they hold."""
