"""The statements that a segment is compiled to, and proofs about their integers."""
