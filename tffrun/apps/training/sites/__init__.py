"""Training on records that stay with the workers that hold them."""
