"""The scheduling rules for CPUs."""
