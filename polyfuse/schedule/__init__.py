"""Automatic scheduling: rules that recognise a loop nest's structure and compose transforms."""

from polyfuse.schedule.driver import DEFAULT_RULES, autoschedule, explain
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, GPUScheduleRule, ScheduleRule, schedule_rule

__all__ = [
    "DEFAULT_RULES",
    "CPUScheduleRule",
    "GPUScheduleRule",
    "LoopNest",
    "ScheduleRule",
    "autoschedule",
    "explain",
    "schedule_rule",
]
