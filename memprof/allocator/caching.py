"""The allocator with PyTorch's default settings."""

from collections.abc import Callable, Hashable

from memprof.allocator.blocks import Block, Pool, State
from memprof.units import round_up

MIB = 1 << 20
SMALLEST_BLOCK = 512
SMALL_SEGMENT, SHARED_SEGMENT = 2 * MIB, 20 * MIB
_LARGEST_SMALL = MIB
SMALLEST_UNSHARED = 10 * MIB  # a request of this size gets a segment of its own
BASE_ADDRESS = 1 << 55  # no process has addresses near it, so nothing can be read or written there


def segment_for(requested: int) -> int:
    """Returns the size that the allocator requests from the driver when no cached block fits."""
    size = round_up(requested, SMALLEST_BLOCK)
    if size < SMALLEST_UNSHARED:
        return SMALL_SEGMENT if size <= _LARGEST_SMALL else SHARED_SEGMENT
    return round_up(size, SMALL_SEGMENT)


class Allocator:
    """A model of the caching allocator that can reserve at most `limit` bytes.

    `place` returns a new segment's address from its size. By default each segment lies below the
    previous segment, as with the CUDA driver.
    """

    def __init__(self, limit: int | None = None, place: Callable[[int], int] | None = None) -> None:
        self.limit = limit
        self.allocated = self.reserved = 0
        self.retries = 0  # how often the cache was emptied to make room
        self._place = place or self._next_address
        self._lowest = BASE_ADDRESS
        self._pools: dict[tuple[Hashable, bool], Pool] = {}

    def allocate(self, requested: int, stream: Hashable = 0) -> Block | None:
        """Returns a block, or None if the device is full even after the cache has been emptied."""
        size = round_up(requested, SMALLEST_BLOCK)
        pool = self.pool(stream, is_small=size <= _LARGEST_SMALL)
        block = self._best_fit(pool, size) or self._reserve(pool, size)
        if block is None:
            self.retries += 1
            self.empty_cache()
            if (block := self._reserve(pool, size)) is None:
                return None
        pool.remove(block)
        block.state = State.USED
        if self._should_split(pool, block.size - size):
            pool.add(block.split(size), State.FREE)
        self.allocated += block.size
        return block

    def pool(self, stream: Hashable, is_small: bool) -> Pool:
        key = stream, is_small
        return self._pools.get(key) or self._pools.setdefault(key, Pool(is_small))

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        block.pool.add(block, State.FREE)

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            for block in list(pool.blocks(State.FREE)):
                self._release(block)

    def _best_fit(self, pool: Pool, size: int) -> Block | None:
        return next(pool.blocks(State.FREE, size), None)

    def _should_split(self, pool: Pool, remainder: int) -> bool:
        return remainder >= SMALLEST_BLOCK if pool.is_small else remainder > _LARGEST_SMALL

    def _reserve(self, pool: Pool, size: int) -> Block | None:
        """Reserves a free block of at least `size` from the device, or returns None if it is
        full."""
        size = segment_for(size)
        if not self._take_from_device(size):
            return None
        return pool.add(Block(pool, self._place(size), size, State.FREE), State.FREE)

    def _release(self, block: Block) -> None:
        if block.is_whole_segment:
            block.pool.remove(block)
            self.reserved -= block.size

    def _take_from_device(self, size: int) -> bool:
        if self.limit is not None and self.reserved + size > self.limit:
            return False
        self.reserved += size
        return True

    def _next_address(self, size: int) -> int:
        self._lowest -= size
        return self._lowest
