"""From a checked nest to launches, by the passes that `passes.py` lists."""
