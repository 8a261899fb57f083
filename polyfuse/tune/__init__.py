"""Searching a recipe's or a rule's parameters by measurement, and keeping the winners."""

from polyfuse.tune.exchange import export_winners, import_winners
from polyfuse.tune.interface import tune

__all__ = ["export_winners", "import_winners", "tune"]
