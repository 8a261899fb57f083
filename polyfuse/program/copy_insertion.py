"""The second phase of specialisation: the calls, with the packing and transfers that they need.

It follows which copies of each array are up to date, and makes another only when a call wants the
array on a device or in a layout that has none.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyfuse.program.flow import ArrayUse, CallSite, Flow
from polyfuse.program.layouts import Layout
from polyfuse.program.library import Callee
from polyfuse.runtime.backend import Device
from polyfuse.runtime.layouts import Placement


@dataclass(frozen=True)
class Situation:
    """What the pass needs to know of a call. It holds no size."""

    devices: Mapping[Device | None, Device]
    """What runs each affinity. On CUDA that depends on the library that the arrays come from."""
    dtypes: Mapping[str, Any]
    """Of the arguments that are passed."""
    constants: frozenset[str]
    owners: Mapping[str, Device]
    """Where the device arrays are."""
    slender: frozenset[str] = frozenset()
    """The constants that stay as they lie, since padding to panels could multiply their size."""

    def device_of(self, site: CallSite) -> Device:
        return self.devices[site.device]

    def key(self) -> tuple[Any, ...]:
        dtypes = frozenset((name, kind, type(kind)) for name, kind in self.dtypes.items())
        owners = frozenset(self.owners.items())
        return *self.devices.values(), dtypes, self.constants, owners, self.slender


class Form(NamedTuple):
    """Where and how an array is stored."""

    device: Device
    layout: Layout | None = None
    window: Placement | None = None
    """The part that the layout holds, if that is not the array itself."""


@dataclass(frozen=True, eq=False)
class ArrayCopy:
    array: str
    form: Form
    kind: str
    """"argument": the caller's memory. "constant": made once and kept. Or "scratch"."""


class Invoke(NamedTuple):
    site: CallSite
    callee: Callee
    """Rewritten for the layouts of the copies."""
    copies: Mapping[str, ArrayCopy]


class Convert(NamedTuple):
    """A kernel copies an array on one device."""

    source: ArrayCopy
    target: ArrayCopy


class Transfer(NamedTuple):
    source: ArrayCopy
    target: ArrayCopy


class Clear(NamedTuple):
    target: ArrayCopy


Operation = Invoke | Convert | Transfer | Clear


class CopyInsertion:
    def __init__(
        self, flow: Flow, situation: Situation, layouts: Mapping[ArrayUse, Layout]
    ) -> None:
        self._flow, self._situation, self._layouts = flow, situation, layouts
        self.operations: list[Operation] = []
        self.homes: dict[str, ArrayCopy] = {}
        """The caller's own copy of each output and each device array."""
        self._current: dict[str, dict[Form, ArrayCopy]] = {name: {} for name in flow.uses}
        for name in (*situation.owners, *flow.outputs):
            writers = [use.site for use in flow.uses[name] if use.writes]
            device = situation.device_of(writers[-1]) if writers else situation.devices[None]
            home = self.homes[name] = ArrayCopy(
                name, Form(situation.owners.get(name, device)), "argument"
            )
            if name in situation.dtypes:
                self._current[name] = {home.form: home}
        for site in flow.sites:
            self._invoke(site)
        for name in filter(flow.written.__contains__, flow.outputs):
            self._read(name, self.homes[name].form)

    def _invoke(self, site: CallSite) -> None:
        device, copies = self._situation.device_of(site), {}
        layouts = {use.argument: self._layouts[use] for use in site.uses if use in self._layouts}
        for use in sorted(site.uses, key=lambda use: use.writes):
            layout = layouts.get(use.argument)
            form = Form(device, layout, use.window if layout else None)
            copies[use.argument] = (
                self._write(use, form) if use.writes else self._read(use.array, form)
            )
        written = {copies[use.argument] for use in site.uses if use.writes and use.window is None}
        for use in site.uses:
            # As in any call, an input that is also an output is as if it had been copied first.
            if not use.writes and (copy := copies[use.argument]) in written:
                copies[use.argument] = ArrayCopy(use.array, copy.form, "scratch")
                self.operations.append(Convert(copy, copies[use.argument]))
        callee = self._flow.library.with_layouts(site.callee, layouts)
        self.operations.append(Invoke(site, callee, copies))

    def _write(self, use: ArrayUse, form: Form) -> ArrayCopy:
        current = self._current[use.array]
        if current and use.keeps:
            copy = self._read(use.array, form)
        else:
            copy = current.get(form) or self._new(use.array, form)
            if use.keeps and use.window is None:
                self.operations.append(Clear(copy))
        self._current[use.array] = {form: copy}
        return copy

    def _new(self, array: str, form: Form) -> ArrayCopy:
        home = self.homes.get(array)
        return home if home is not None and home.form == form else ArrayCopy(array, form, "scratch")

    def _read(self, array: str, form: Form) -> ArrayCopy:
        current = self._current[array]
        if form not in current:
            is_on_host = array in self._flow.interface.arrays and array not in self.homes
            current[form] = (
                self._from_host(array, form) if is_on_host else self._derive(array, form)
            )
        return current[form]

    def _from_host(self, array: str, form: Form) -> ArrayCopy:
        """Every device takes a host array from the host, if the program doesn't write it."""
        is_kept = form.layout is not None or not form.device.works_in_host_memory
        if is_kept and array in self._situation.constants:
            return ArrayCopy(array, form, "constant")
        if form.layout is None:
            return ArrayCopy(array, form, "argument")
        return self._converted(
            self._read(array, Form(form.device)), ArrayCopy(array, form, "scratch")
        )

    def _derive(self, array: str, form: Form) -> ArrayCopy:
        current, target = self._current[array], self._new(array, form)
        if not current:
            # A window on memory that nothing has written, as np.empty_like leaves it.
            return target
        source = max(
            current.values(),
            key=lambda copy: (copy.form.device == form.device, copy.form.layout == form.layout),
        )
        if source.form.device == form.device:
            return self._converted(source, target)
        arrived = source.form._replace(device=form.device)
        # A transfer takes whole spans, and would overwrite the gaps in a view that the caller gave.
        is_supplied = target.kind == "argument" and array in self._situation.dtypes
        if arrived == form and not is_supplied:
            self.operations.append(Transfer(source, target))
            return target
        between = ArrayCopy(array, arrived, "scratch")
        self.operations.append(Transfer(source, between))
        return self._converted(between, target)

    def _converted(self, source: ArrayCopy, target: ArrayCopy) -> ArrayCopy:
        self.operations.append(Convert(source, target))
        return target
