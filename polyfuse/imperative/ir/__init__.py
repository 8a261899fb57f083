"""The statements that a region is compiled to, and proofs about their integers."""
