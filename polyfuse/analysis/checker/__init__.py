"""The proof that a transformed nest computes what the original does."""
