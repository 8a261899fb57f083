"""The numbers and arrays that a function sees while it is compiled."""
