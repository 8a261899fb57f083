"""A kernel compiled for one signature: generated and built, or read from the disk cache."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from polyfuse.adapter.library import CacheMode
from polyfuse.analysis.checker.races import require_race_free
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Generated, Signature
from polyfuse.errors import first_line, warn
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import Steps
from polyfuse.runtime import cache
from polyfuse.runtime.backend import Binary, Device
from polyfuse.runtime.background import in_background
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.opencl.programs import BUILD_SETTINGS
from polyfuse.target import Target
from polyfuse.transform import fix_parameters

Scheduler: TypeAlias = Callable[[Kernel, Signature, Target], Kernel]
_Fact = TypeVar("_Fact")
_BUILDS_AT_ONCE = 2

# One for the process: isl's context and the switches of loopy and PyOpenCL are global.
building = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=building.acquire,
        after_in_parent=building.release,
        after_in_child=building.release,
    )


@dataclass(frozen=True)
class CacheEntry:
    """What the disk cache holds."""

    generated: Generated
    scheduled: Kernel | bytes
    """The kernel, without the caller's own steps."""
    binary: bytes | None = None

    @cached_property
    def kernel(self) -> Kernel:
        kernel = self.scheduled
        return pickle.loads(kernel) if isinstance(kernel, bytes) else kernel

    def __reduce__(self) -> tuple[Any, ...]:
        # A warm call has no use for the kernel, so it is unpickled only if someone asks for it.
        kernel = self.scheduled
        kernel = kernel if isinstance(kernel, bytes) else pickle.dumps(kernel)
        return CacheEntry, (self.generated, kernel, self.binary)


class Variant:
    """The code that runs a call."""

    def __init__(
        self,
        key: str | None,
        entry: CacheEntry,
        program: Binary | Future[Binary],
        history: Steps,
        signature: Signature,
    ) -> None:
        self._key, self._entry, self._history = key, entry, history
        self.generated, self._program, self.signature = entry.generated, program, signature
        self.awaits_saving = key is not None and entry.binary is None

    @cached_property
    def program(self) -> Binary:
        return self._program.result() if isinstance(self._program, Future) else self._program

    @property
    def source(self) -> str:
        """The OpenCL or CUDA source."""
        return self.generated.source

    @cached_property
    def kernel(self) -> Kernel:
        """The kernel as it was scheduled."""
        kernel = self._entry.kernel
        return kernel.with_history(Steps(self._history + kernel.steps), kernel.notes)

    def save_binary(self) -> None:
        """Call it after a launch: PoCL finishes its machine code then, for the group size."""
        self.awaits_saving = False
        assert self._key is not None
        with building:
            cache.store(self._key, replace(self._entry, binary=self.program.binary()))


class _OverlappedBuilds(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._turns: threading.Semaphore | None = None

    def start(
        self, build: Callable[[], Binary], forget: Callable[[], Any]
    ) -> Binary | Future[Binary]:
        """The first is waited for, as it loads what all share. One that fails is forgotten."""
        if (turns := self._turns) is None:
            self.enter_context(building)
            self._turns = threading.Semaphore(_BUILDS_AT_ONCE)
            return build()

        def build_in_turn() -> Binary:
            with turns:
                return build()

        def finish() -> None:
            try:
                wait([future])
            finally:
                if not future.done() or future.exception():
                    forget()

        future = self.enter_context(in_background(build_in_turn))
        self.callback(finish)
        return future


_OVERLAPPED: ContextVar[_OverlappedBuilds | None] = ContextVar("builds", default=None)


@contextmanager
def overlapped_builds() -> Iterator[None]:
    """The compiler runs while the next kernels are scheduled. Its errors are raised at the end."""
    with _OverlappedBuilds() as builds:
        builds.callback(_OVERLAPPED.reset, _OVERLAPPED.set(builds))
        yield


class Variants:
    """A kernel's variants, each made when a call first needs it."""

    def __init__(
        self, kernel: Kernel, schedule: Scheduler | None = None, schedule_key: str = ""
    ) -> None:
        """`schedule_key` is whatever, besides its name, decides what `schedule` does."""
        self.kernel, self.schedule, self._schedule_key = kernel, schedule, schedule_key
        self._made: dict[Any, Variant] = {}
        self._entries: dict[Any, CacheEntry] = {}

    def specialized(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        placements: Mapping[str, Placement],
        device: Device,
    ) -> Signature:
        """The signature with the sizes and strides that are worth compiling in."""
        return signature

    def is_general(self, chosen: Variants, signature: Signature, device: Device) -> bool:
        """Whether what `for_call` has given may serve other sizes too."""
        return chosen is self

    def for_call(self, signature: Signature, sizes: Mapping[str, int], device: Device) -> Variants:
        """The variants that serve these sizes. A subclass has others for some."""
        return self

    def get(self, signature: Signature, device: Device) -> Variant:
        slot = (_describe(signature), device.site)
        if slot not in self._made:
            with building:
                if slot not in self._made:
                    self._made[slot] = self._make(signature, device)
        return self._made[slot]

    def code(self, signature: Signature, device: Device) -> Generated:
        """What `get` would build."""
        return self.entry(signature, device).generated

    def entry(self, signature: Signature, device: Device) -> CacheEntry:
        """The scheduled kernel and its code, which need not be built yet."""
        slot = (_describe(signature), device.site)
        if slot not in self._entries:
            with building:
                if slot not in self._entries:
                    self._entries[slot] = self._load_or_generate(signature, device)
        return self._entries[slot]

    def _load_or_generate(self, signature: Signature, device: Device) -> CacheEntry:
        kernel, key = self.kernel, self._key(signature, device)
        entry = cache.load(key) if key else None
        if entry is None:
            cache.allow_miss(f"The kernel {kernel.name!r} for these arguments")
            result, code = schedule_and_generate(kernel, signature, device.target, self.schedule)
            result = result.with_history(Steps(result.steps[len(kernel.steps) :]), result.notes)
            entry = CacheEntry(code, result)
            if key:
                cache.store(key, entry)
        return entry

    def _make(self, signature: Signature, device: Device) -> Variant:
        entry = self.entry(signature, device)
        program: Binary | Future[Binary]
        if entry.binary is not None:
            try:
                program = device.load(entry.binary, entry.generated)
            except device.errors as error:
                warn(f"{device.name!r} refuses a cached binary ({first_line(error)}). Rebuilding.")
                entry = replace(entry, binary=None)
        if entry.binary is None:
            builds = _OVERLAPPED.get() if device.builds_apart else None
            forget = partial(self._made.pop, (_describe(signature), device.site), None)
            build = partial(device.build, entry.generated)
            program = builds.start(build, forget) if builds else build()
        # The user can't act on notes about a schedule that they didn't write.
        for note in () if self.schedule or signature.dry_run else entry.generated.notes:
            warn(note)
        return Variant(self._key(signature, device), entry, program, self.kernel.steps, signature)

    def _key(self, signature: Signature, device: Device) -> str | None:
        kernel, schedule = self.kernel, self.schedule
        if not cache.is_enabled() or runs_user_code(kernel):
            return None
        return cache.key_for(
            kernel.fingerprint,
            bool(kernel.steps),
            _describe(signature),
            schedule and f"{schedule.__module__}.{schedule.__qualname__}",
            self._schedule_key,
            device.identity,
            repr(device.target),
            tuple(os.environ.get(name) for name in BUILD_SETTINGS),
        )


def remembered(kernel: Kernel, question: str, find: Callable[[], _Fact]) -> _Fact:
    """With such facts on disk, a warm start needs no analysis of the kernel."""
    if runs_user_code(kernel):
        return find()
    return cache.remembered((kernel.fingerprint, question), find)


def runs_user_code(kernel: Kernel) -> bool:
    """Whether the user's own Python helps to write the source. No key could cover that."""
    modules = {type(function).__module__ for function in kernel.unit.callables_table.values()}
    return bool(kernel.entry.preamble_generators or kernel.entry.symbol_manglers) or any(
        module.partition(".")[0] not in ("loopy", "polyfuse") for module in modules
    )


def schedule_and_generate(
    kernel: Kernel, signature: Signature, target: Target, schedule: Scheduler | None = None
) -> tuple[Kernel, Generated]:
    with building, CacheMode(False):
        # Transforms check their results, but nothing has checked the tags that a kernel came with.
        if all(step.evidence != "asserted" for step in kernel.steps):
            require_race_free(kernel.nest)
        kernel = with_loopy_arithmetic(kernel, signature.dtypes)
        if signature.sizes:
            kernel = fix_parameters(kernel, **signature.sizes)
        if schedule is not None:
            kernel = schedule(kernel, signature, target)
        return kernel, generate(kernel, signature, target)


def _describe(signature: Signature) -> str:
    """A signature as text. Python's `float` equals NumPy's float64, but is another signature."""
    dtypes = {
        name: f"np.{dtype.name}" if isinstance(dtype, np.dtype) else dtype.__name__
        for name, dtype in sorted(signature.dtypes.items())
    }
    return repr(replace(signature, dtypes=dtypes, layouts=dict(sorted(signature.layouts.items()))))
