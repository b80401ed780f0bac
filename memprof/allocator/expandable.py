"""The allocator under `expandable_segments:True`: a pool is one range, mapped page by page."""

from memprof.allocator.blocks import Block, Pool, State
from memprof.allocator.caching import (
    SHARED_SEGMENT,
    SMALL_SEGMENT,
    SMALLEST_BLOCK,
    Allocator,
)
from memprof.units import round_up

_RANGE = SHARED_SEGMENT << 22  # 80 TiB: a real range is sized so that it never runs out


class ExpandableAllocator(Allocator):
    def _best_fit(self, pool: Pool, size: int) -> Block | None:
        """Counts a block that can expand at its largest possible size, so that it is used last."""
        best = None
        for block in pool.blocks(State.FREE, size):
            if best and _expandable_size(block) >= _expandable_size(best):
                break
            best = block
        return best

    def _should_split(self, pool: Pool, rest: int) -> bool:
        return rest >= SMALLEST_BLOCK

    def _reserve(self, pool: Pool, size: int) -> Block | None:
        block = self._find_address_range(pool, size)
        while block.state is State.UNMAPPED or block.size < size:
            has_begun = block.state is State.FREE
            hole = block.after if has_begun and block.after else block
            wanted = min(round_up(size - block.size * has_begun, _page(pool)), hole.size)
            if not self._take_from_device(wanted):
                return None
            block = _set_state(hole, hole.address, wanted, State.FREE)
        return block

    def _find_address_range(self, pool: Pool, size: int) -> Block:
        """Returns the first block of the lowest `size` bytes that are all free or unmapped."""
        for hole in sorted(pool.blocks(State.UNMAPPED), key=lambda each: each.address):
            first = hole.before if hole.before and hole.before.state is State.FREE else hole
            if _unused_from(first) >= size:
                return first
        whole = max(_RANGE, round_up(size, SHARED_SEGMENT))
        return pool.add(Block(pool, self._place(whole), whole, State.UNMAPPED), State.UNMAPPED)

    def _release(self, block: Block) -> None:
        """Unmaps the whole pages inside `block`."""
        origin, page = block, _page(block.pool)
        while origin.before:
            origin = origin.before
        start = origin.address + round_up(block.address - origin.address, page)
        if (size := (block.address + block.size - start) // page * page) > 0:
            _set_state(block, start, size, State.UNMAPPED)
            self.reserved -= size


def _page(pool: Pool) -> int:
    return SMALL_SEGMENT if pool.is_small else SHARED_SEGMENT


def _expandable_size(block: Block) -> int:
    after = block.after
    return block.size + (after.size if after and after.state is State.UNMAPPED else 0)


def _unused_from(block: Block | None) -> int:
    size = 0
    while block and block.state is not State.USED:
        size, block = size + block.size, block.after
    return size


def _set_state(block: Block, start: int, size: int, state: State) -> Block:
    """Changes the state of a part of `block`, and returns the block that then contains that
    part."""
    pool, earlier = block.pool, block.state
    pool.remove(block)
    part = block.split(start - block.address) if start > block.address else block
    tail = part.split(size) if size < part.size else None
    part.state = State.USED  # temporarily, so that the rest is not merged with it again
    for rest in (block, tail):
        if rest and rest is not part:
            pool.add(rest, earlier)
    return pool.add(part, state)
