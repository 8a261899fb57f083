"""Type inference, and what proofs assume of types."""
