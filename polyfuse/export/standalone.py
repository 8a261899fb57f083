"""Source that someone else will build and launch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from polyfuse.analysis.bounds import out_of_bounds
from polyfuse.codegen.interface import Generated, Signature
from polyfuse.errors import KernelError, unknown_name, warn
from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.variants import schedule_and_generate
from polyfuse.target import LANGUAGES, NAMED_TARGETS, Target


def generate_standalone(kernel: Kernel, signature: Signature, target: Target) -> Generated:
    for message, sizes in out_of_bounds(kernel.nest):
        if kernel.nest.assumptions.is_subset(sizes):
            raise KernelError(f"{message.rstrip('.')}, at all sizes.")
    _, generated = schedule_and_generate(kernel, signature, target)
    for note in generated.notes:
        warn(note)
    return generated


def target_for(language: str, device: Any) -> Target:
    """What to write source for. `device` is a `Target`, a device, or None for a typical one."""
    if language not in LANGUAGES:
        raise KernelError(unknown_name("target", language, LANGUAGES))
    if device is None:
        device = NAMED_TARGETS["cuda" if language == "cuda" else "cpu"]
    target = device if isinstance(device, Target) else get_device(device).target
    return replace(target, language=language)
