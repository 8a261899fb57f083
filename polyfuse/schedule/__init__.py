"""Rules that schedule a kernel for a target."""
