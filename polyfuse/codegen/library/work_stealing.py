"""Work stealing: how the started groups of a long launch on a CPU take their chunks of the work.

Each core has a queue of neighbouring chunks, which is just a counter. Once that is empty, it steals
from the next core's. So a core streams through one stretch of memory, and in the next launch finds
that stretch in its own caches. With one queue for all, a pass over 13 MB took 1.7 times as long.

Each visit to a queue waits for the core's pending stores. So a short launch takes several chunks at
a time, and fewer towards the end, where the cores must come out even (guided self-scheduling).
"""

import struct

from polyfuse.codegen.targets.renderer import Renderer
from polyfuse.target import LINE_BYTES

_GUIDED_VISITS = 8
CHUNKS_PER_GROUP = _GUIDED_VISITS**2 // 2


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

/* How many of a queue's chunks have been taken after some visits. */
{inline} int pf_chunks_taken(int visits, int is_guided)
{{
  const int left = visits < {_GUIDED_VISITS} ? {_GUIDED_VISITS} - visits : 0;
  return is_guided ? {CHUNKS_PER_GROUP} - (left * left + 1) / 2 : visits;
}}

{inline} {renderer.long} pf_take_chunks({space}int *queues, int own, int *emptied, int *count)
{{
  const int cores = {renderer.started_groups};
  for (; *emptied < cores; ++*emptied)
  {{
    const int owner = (own + *emptied) % cores;
    {space}int *queue = queues + {LINE_BYTES // 4} * owner;
    const int visits = atomic_inc(queue), is_guided = queue[2];
    const int taken = pf_chunks_taken(visits, is_guided);
    *count = pf_chunks_taken(visits + 1, is_guided) - taken;
    if (taken < {CHUNKS_PER_GROUP})
      return {CHUNKS_PER_GROUP} * owner + taken;
  }}
  return {CHUNKS_PER_GROUP} * cores;
}}"""


def fresh_counters(started: int, *, has_rdtscp: bool) -> bytes:
    """A cache line for each group: its counter, and whether it may ask which core it is on.

    The third word, which asks for guided self-scheduling, is set only by the host launcher.
    """
    return struct.pack("ii", 0, has_rdtscp).ljust(LINE_BYTES, b"\0") * started
