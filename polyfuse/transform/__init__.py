"""Transforms: functions from kernel to kernel, each checked."""
