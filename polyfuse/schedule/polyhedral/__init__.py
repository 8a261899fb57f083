"""The polyhedral rule: a schedule for any affine nest, found from its exact dependences."""

from polyfuse.schedule.polyhedral.rule import Polyhedral

__all__ = ["Polyhedral"]
