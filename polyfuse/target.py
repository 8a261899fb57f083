"""What code is scheduled and generated for."""

from __future__ import annotations

from dataclasses import dataclass

from polyfuse.errors import DeviceError, unknown_name

MAX_SIDE_GROUPS = 65_535
"""The most groups that a GPU is sure to start along axis 1 or 2."""
MAX_LANES = 16
"""The width of OpenCL's longest vector types."""
LINE_BYTES = 64
"""The length of a CPU's cache lines."""
WARP = 32
"""How many neighbours along l.0 have their accesses served together. In CUDA, they are a warp."""
LANGUAGES = ("opencl", "cuda", "c")

_TYPICAL = {
    "cpu": {"vector_bytes": 32, "cores": 1, "cache_bytes": 1 << 20},
    "gpu": {"vector_bytes": 16, "cores": 64, "cache_bytes": 32 << 10},
}


@dataclass(frozen=True)
class Target:
    """A device's properties. One can be written down without owning the device.

    A property that is left at 0 takes the value that is typical of the kind.
    """

    kind: str = "cpu"
    """"cpu" or "gpu"."""
    vector_bytes: int = 0
    cores: int = 0
    """On a GPU, its multiprocessors or compute units."""
    cache_bytes: int = 0
    """The cache that a core has to itself."""
    max_group_size: int = 256
    local_memory_bytes: int = 32 << 10
    has_float64: bool = True
    language: str = "opencl"
    """"opencl"; or "cuda" on a GPU, or "c" on a CPU."""
    shared_cache_bytes: int = 32 << 20
    """The last level of cache."""
    vector_registers: int = 16
    """How many a CPU's core has."""
    warp_size: int = 0
    """How many neighbouring work-items can exchange registers. 0 where none can."""
    compute_capability: int = 0
    """An NVIDIA GPU's architecture, such as 80 for sm_80. Tensor cores are used from 80 on."""
    has_byte_dots: bool = False
    """Whether a CPU can multiply small integers and add neighbouring products, all in one step."""
    has_cheap_launches: bool = False
    """Whether a launch takes about a microsecond, as on the host's own threads."""

    def __post_init__(self) -> None:
        if self.kind not in _TYPICAL:
            raise DeviceError(unknown_name("kind of target", self.kind, _TYPICAL))
        if self.language not in LANGUAGES:
            raise DeviceError(unknown_name("language", self.language, LANGUAGES))
        if self.language == "cuda" and self.kind != "gpu":
            raise DeviceError('CUDA is for targets with kind="gpu".')
        if self.language == "c" and self.kind != "cpu":
            raise DeviceError('C is for targets with kind="cpu".')
        if self.warp_size < 0 or self.warp_size & (self.warp_size - 1):
            raise DeviceError(f"warp_size must be 0 or a power of two, not {self.warp_size!r}.")
        if self.language == "cuda" and self.warp_size not in (0, WARP):
            raise DeviceError(f"CUDA's warps have {WARP} work-items, not {self.warp_size}.")
        for name, typical in _TYPICAL[self.kind].items():
            object.__setattr__(self, name, getattr(self, name) or typical)

    @property
    def array_alignment(self) -> int:
        """Arrays in local and private memory start at multiples of this many bytes."""
        return max(self.vector_bytes, 16)


NAMED_TARGETS = {
    "cpu": Target(),
    "gpu": Target("gpu"),
    # An H100. Every CUDA device allows such groups, and that much static shared memory.
    "cuda": Target(
        "gpu",
        cores=132,
        cache_bytes=256 << 10,
        max_group_size=1024,
        local_memory_bytes=48 << 10,
        language="cuda",
        warp_size=WARP,
        compute_capability=90,
    ),
}


@dataclass(frozen=True)
class Strided:
    """A layout whose offset and strides, in elements, are run-time arguments."""

    unit_axis: int | None = None
    """The axis whose stride is known to be 1."""
    strides: tuple[int, ...] | None = None
    """All the strides, if they are compiled in."""
