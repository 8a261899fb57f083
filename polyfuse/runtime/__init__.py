"""Devices, arguments, launches and the disk cache."""
