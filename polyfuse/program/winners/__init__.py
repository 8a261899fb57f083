"""The schedules that `tune` has stored: their database, and how a call finds and replays one."""
