"""The polyhedral rule: a schedule for any affine nest, found from its exact dependences."""

from polyfuse.schedule.polyhedral.distribution import Distribution
from polyfuse.schedule.polyhedral.rule import Polyhedral
from polyfuse.schedule.polyhedral.untiled import with_parallel_loops

__all__ = ["Distribution", "Polyhedral", "with_parallel_loops"]
