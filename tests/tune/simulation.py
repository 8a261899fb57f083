"""Workers that make up their times, so that a search can be tested without a build or a clock."""

import random
import threading
import time
from ast import literal_eval
from dataclasses import dataclass, field

import polyfuse as pf
from polyfuse.program.winners.records import Hardware
from polyfuse.testing.timing import Timing
from polyfuse.tune import driver
from polyfuse.tune.worker import DeviceInfo

SCALE = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", name="scale")
NO_STEPS = {"format": "polyfuse-steps", "version": 1, "steps": []}


@dataclass
class Cluster:
    """`seconds` takes the values by name. `on_call` may raise, as a worker would."""

    seconds: object
    places: tuple = (("one", "cpu"),)
    """The machine and the device of each worker."""
    first_seconds: object = None
    """What the search's own timing finds, if that differs from the final's."""
    code: object = str
    on_call: object = lambda worker, method, values: None
    calls: list = field(default_factory=list)
    overlaps: list = field(default_factory=list)
    patience = 0.0

    def tune(self, monkeypatch, recipe, *, kernel=SCALE, parameters=None, **options):
        self.calls.clear()
        self.active, self.lock = [], threading.Lock()
        self._new = [_Worker(self, *place) for place in self.places]
        monkeypatch.setattr(driver, "LocalPool", lambda *_: self)
        return pf.tune(kernel, recipe, parameters or {"n": 100}, **options)

    def newcomers(self):
        new, self._new = self._new, []
        return new

    def close(self):
        pass

    def called(self, method):
        return [values for name, values in self.calls if name == method]


def _values(point):
    return None if point is None else {name: literal_eval(label) for name, label in point}


@dataclass(eq=False)
class _Worker:
    cluster: Cluster
    name: str
    device: str

    def machine(self):
        return self.name

    def device_info(self):
        return DeviceInfo(Hardware(self.device, "driver"), pf.Target())

    def call(self, method, *arguments, limit=None):
        if method == "run_reference":
            return 0.0
        cluster, entry = self.cluster, (self.name, method)
        values = (
            list(map(_values, arguments[0])) if method == "time_in_turns" else _values(arguments[0])
        )
        with cluster.lock:
            cluster.calls.append((method, values))
            cluster.overlaps += [{method, m} for name, m in cluster.active if name == self.name]
            cluster.active.append(entry)
        try:
            time.sleep(0.002 * (len(cluster.places) > 1))
            cluster.on_call(self, method, values)
            return getattr(self, f"_{method}")(values)
        finally:
            with cluster.lock:
                cluster.active.remove(entry)

    def _seconds(self, function, values):
        extra = {"device": self.device} if "device" in function.__code__.co_varnames else {}
        return 1000.0 if values is None else function(**values, **extra)

    def _generate(self, values):
        return self.cluster.code(values)

    def _check(self, values):
        pass

    def _time(self, values):
        seconds = self._seconds(self.cluster.first_seconds or self.cluster.seconds, values)
        return Timing((seconds,) * 5), False

    def _time_in_turns(self, shortlist):
        noise = random.Random(0)
        times = [self._seconds(self.cluster.seconds, values) for values in shortlist]
        return [Timing(tuple(t * noise.uniform(0.99, 1.01) for _ in range(30))) for t in times]

    def _steps(self, values):
        return NO_STEPS
