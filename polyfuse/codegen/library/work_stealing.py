"""Work stealing: how the started groups of a long launch on a CPU take their chunks of the work.

Each core has a queue of neighbouring chunks, which is just a counter. Once that is empty, it steals
from the next core's. So a core streams through one stretch of memory, and in the next launch finds
that stretch in its own caches. With one queue for all, a pass over 13 MB took 1.7 times as long.
"""

import struct

from polyfuse.codegen.targets.renderer import Renderer
from polyfuse.target import LINE_BYTES

CHUNKS_PER_GROUP = 32


def stealing_functions(renderer: Renderer) -> str:
    inline, space = renderer.inline, renderer.pointee_space("global")
    return f"""\
/* Any number would be right. That of the core is the same in every launch. */
{inline} int pf_own_queue({space}const int *queues)
{{
  uint core = {renderer.hardware_id("g.0")};
#if defined(__clang__) && defined(__x86_64__)
  if (queues[1])
    __asm__ volatile("rdtscp" : "=c"(core) : : "eax", "edx");
#endif
  return (core & 4095) % (uint){renderer.started_groups};
}}

{inline} {renderer.long} pf_take_chunk({space}int *queues, int own, int *emptied)
{{
  const int cores = {renderer.started_groups};
  for (; *emptied < cores; ++*emptied)
  {{
    const int owner = (own + *emptied) % cores;
    const int taken = atomic_inc(queues + {LINE_BYTES // 4} * owner);
    if (taken < {CHUNKS_PER_GROUP})
      return {CHUNKS_PER_GROUP} * owner + taken;
  }}
  return {CHUNKS_PER_GROUP} * cores;
}}"""


def fresh_counters(started: int, *, has_rdtscp: bool) -> bytes:
    """A cache line for each group: its counter, and whether it may ask which core it is on."""
    return struct.pack("ii", 0, has_rdtscp).ljust(LINE_BYTES, b"\0") * started
