"""Gives each live tensor a whole buffer, and reuses a buffer once its tensor is dead.

Whole buffers, because WebGPU forbids binding one buffer read-only and writable in a dispatch.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from wgpu_ep.passes import Pass
from wgpu_ep.resident import Cache, Fed
from wgpu_ep.target import Target
from wgpu_ep.tensor import Constant, Counters, HostValue, Storage
from wgpu_ep.tracing import peek
from wgpu_ep.wgsl import count_parts


@dataclass(frozen=True)
class Assignment:
    # The pool buffers of each storage: several if it is past the binding limit. Buffer 0 is the
    # largest, so that plans which share a pool agree on which buffers are large.
    buffers: dict[Storage, list[int]]
    count: int
    live_bytes: int  # the most that is alive at once, at the sizes that were traced


def last_uses(steps: Sequence[Pass]) -> dict[Storage, int]:
    return {
        storage: position
        for position, step in enumerate(steps)
        for storage in (*step.reads, *step.writes)
        if not isinstance(storage, Constant | Counters | Fed | Cache)
    }


def assign_buffers(
    steps: Sequence[Pass], outputs: Collection[Storage], kept: Collection[Storage], target: Target
) -> Assignment:
    """`outputs` live to the end of the run. Those in `kept` outlive it, outside the pool."""
    last_use = {
        storage: len(steps) if storage in outputs else position
        for storage, position in last_uses(steps).items()
        if storage not in kept
    }
    sizes: list[int] = []
    free: list[int] = []
    buffers: dict[Storage, list[int]] = {}
    live = most_live = 0

    def take(size: int) -> int:
        # The smallest free buffer that is large enough, else the largest, which then grows. A tiny
        # tensor does not tie up a large buffer, nor a large tensor a tiny one.
        similar = [each for each in free if size <= 16 * sizes[each] <= 256 * size]
        if not similar:
            sizes.append(size)
            return len(sizes) - 1
        best = min(similar, key=lambda each: (sizes[each] < size, abs(sizes[each] - size)))
        free.remove(best)
        sizes[best] = max(sizes[best], size)
        return best

    def allocate(storage: Storage) -> int:
        total, limit = peek(storage.nbytes), target.binding_bytes
        parts = range(count_parts(storage, target))
        buffers[storage] = [take(min(total - part * limit, limit)) for part in parts]
        return total

    live += sum(allocate(storage) for storage in last_use if isinstance(storage, HostValue))
    for position, step in enumerate(steps):
        # Outputs are placed before inputs are released: no pass runs in place.
        live += sum(allocate(new) for new in step.writes if new in last_use and new not in buffers)
        most_live = max(most_live, live)
        for storage in dict.fromkeys((*step.reads, *step.writes)):
            if last_use.get(storage) == position:
                free.extend(buffers[storage])
                live -= peek(storage.nbytes)

    order = sorted(range(len(sizes)), key=lambda each: -sizes[each])
    rank = {buffer: position for position, buffer in enumerate(order)}
    ranked = {storage: [rank[each] for each in parts] for storage, parts in buffers.items()}
    return Assignment(ranked, len(sizes), most_live)
