"""What a kernel reads, writes and computes, and the proofs about it."""
