"""A nest as hardware runs it: its axes, launches, barriers and parallel reductions."""
