"""A ring of shared-memory slots between the loader warp and the consumer warpgroups.

Both sides count the slots that they have passed, from the start of the kernel. A slot's `full` barrier completes when
its bytes have landed, and its `empty` barrier when every consumer has released it. A note of a few integers travels
with each slot, so that consumers never wait on global memory to learn what a slot holds.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flexind.templates.entry import Value
from flexind.templates.triton_compat import thread_barrier

_NOTE = gl.constexpr(8)


class Ring(NamedTuple):
    full: Value
    empty: Value
    notes: Value
    tiles: Value
    """Whatever buffers the slots stand for."""


@gluon.jit
def _barriers(stages: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(barriers.index(stage), count=arrivals)
    return barriers


@gluon.jit
def make(tiles: gl.tuple, stages: gl.constexpr, consumers: gl.constexpr, producers: gl.constexpr = 1) -> Ring:
    notes = gl.allocate_shared_memory(gl.int32, [stages, _NOTE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(_barriers(stages, producers), _barriers(stages, consumers), notes, tiles)


@gluon.jit
def make_own(tiles: gl.tuple, stages: gl.constexpr) -> Ring:
    """For a warpgroup that loads for itself. An unused barrier would share its bytes with a tile, and spoil it."""
    full = _barriers(stages, 1)
    return Ring(full, full, full, tiles)


@gluon.jit
def slot(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def held_slot(ring: Ring, count: gl.tensor, steps: gl.tensor) -> gl.tensor:
    """The slot of a tile that many steps read. `steps` counts them, and only makes the result seem to change.

    Hoisted out of a loop, the tile's matrix descriptors would take two registers each. Worse, ptxas 12.8 may share
    them between blocks of code that do not both run.
    """
    return slot(ring, count) + (steps >> 31)


@gluon.jit
def _phase(ring: Ring, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def in_every_thread(size: gl.constexpr) -> gl.tensor:
    """0, 1, ... with the whole vector in each thread, so that `field` costs nothing."""
    return gl.arange(0, size, gl.BlockedLayout([size], [32], [gl.num_warps()], [0]))


@gluon.jit
def field(vector: gl.tensor, place: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(in_every_thread(vector.shape[0]) == place, vector, 0), 0)


@gluon.jit
def await_free(ring: Ring, count: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.empty.index(slot(ring, count)), _phase(ring, count) ^ 1)
    return slot(ring, count)


@gluon.jit
def claim(ring: Ring, count: gl.tensor, nbytes: gl.constexpr, note: gl.tuple = None) -> gl.shared_memory_descriptor:
    """Waits for a free slot. Returns the barrier on which `nbytes` must then arrive."""
    await_free(ring, count)
    return expect(ring, count, nbytes, note)


@gluon.jit
def expect(ring: Ring, count: gl.tensor, nbytes: gl.constexpr, note: gl.tuple = None) -> gl.shared_memory_descriptor:
    """Claims a slot that is known to be free."""
    at = slot(ring, count)
    if note is not None:
        places = in_every_thread(_NOTE)
        vector = places * 0
        for place in gl.static_range(len(note)):
            vector = gl.where(places == place, note[place], vector)
        ring.notes.index(at).store(vector)
    if nbytes == 0:
        mbarrier.arrive(ring.full.index(at))
    else:
        mbarrier.expect(ring.full.index(at), nbytes)
    return ring.full.index(at)


@gluon.jit
def acquire(ring: Ring, count: gl.tensor, wanted: gl.tensor = True) -> gl.tensor:
    mbarrier.wait(ring.full.index(slot(ring, count)), _phase(ring, count), pred=wanted)
    return slot(ring, count)


@gluon.jit
def read_note(ring: Ring, count: gl.tensor, fields: gl.constexpr) -> gl.tuple:
    vector = ring.notes.index(slot(ring, count)).load(in_every_thread(_NOTE).type.layout)
    note: gl.tuple = ()
    for place in gl.static_range(fields):
        note += (field(vector, place),)
    return note


@gluon.jit
def arrive(ring: Ring, count: gl.tensor, when: gl.tensor) -> None:
    """One thread arrives for the warpgroup, so a barrier must lie between the last read of the slot and this."""
    mbarrier.arrive(ring.empty.index(slot(ring, count)), pred=when)


@gluon.jit
def release(ring: Ring, count: gl.tensor, when: gl.tensor) -> None:
    thread_barrier()
    arrive(ring, count, when)


# Two warpgroups meet at a named barrier: one signals and goes on, the other waits. Triton takes ids from 0 up, one a
# partition and two more.
_FIRST_FREE_BARRIER = gl.constexpr(8)


@gluon.jit
def signal(barrier: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        "bar.arrive $1, 256; mov.b32 $0, 0;", "=r,r,~{memory}", [_FIRST_FREE_BARRIER + barrier], gl.int32, False, 1
    )


@gluon.jit
def await_signal(barrier: gl.tensor) -> None:
    gl.inline_asm_elementwise(
        "bar.sync $1, 256; mov.b32 $0, 0;", "=r,r,~{memory}", [_FIRST_FREE_BARRIER + barrier], gl.int32, False, 1
    )
