"""Streaming images through worker threads and into batches, in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

# The limits on the items that one stage holds.
MAX_PENDING_ITEMS, MAX_PENDING_BYTES = 128, 2**29
_MAX_THREADS = 32
THREAD_NAME = "i2i_zoo"


def count_threads() -> int:
    """Return the thread pool size: one per core that this process may use, up to 32."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(core_count or 1, _MAX_THREADS)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], count_bytes: Callable[[Result], int]
) -> Generator[Result, None, None]:
    """Yield `map(function, items)` in order, computed ahead by worker threads. The caller's thread reads `items`.

    `count_bytes` gives the memory that a result needed. The largest recent value limits how far the threads run
    ahead. Closing the generator cancels the calls that have not started.
    """
    thread_count, condition = count_threads(), threading.Condition()
    recent_bytes: deque[int] = deque(maxlen=2 * thread_count)
    pending: deque[Future[Result]] = deque()
    yielded_count, is_closed = 0, False

    def fits_in_memory(index: int) -> bool:
        return (index - yielded_count) * max(recent_bytes, default=MAX_PENDING_BYTES) < MAX_PENDING_BYTES

    def call_function(index: int, item: Item) -> Result:
        with condition:
            condition.wait_for(lambda: is_closed or fits_in_memory(index))
        if is_closed:
            raise CancelledError
        result = function(item)
        with condition:
            recent_bytes.append(count_bytes(result))
        return result

    def can_submit(index: int) -> bool:
        with condition:
            return len(pending) < MAX_PENDING_ITEMS and fits_in_memory(index)

    def pop_result() -> Result:
        nonlocal yielded_count
        result = pending.popleft().result()
        with condition:
            yielded_count += 1
            condition.notify_all()
        return result

    executor = ThreadPoolExecutor(thread_count, THREAD_NAME)
    try:
        for index, item in enumerate(items):
            pending.append(executor.submit(call_function, index, item))
            while pending and (pending[0].done() or not can_submit(index + 1)):
                yield pop_result()
        while pending:
            yield pop_result()
    finally:
        with condition:
            is_closed = True
            condition.notify_all()
        executor.shutdown(cancel_futures=True)


def group_into_batches[Item](
    items: Iterable[Item],
    get_key: Callable[[Item], Hashable],
    get_batch_size: Callable[[Item], int],
    count_bytes: Callable[[Item], int],
) -> Iterator[list[Item]]:
    """Yield every item once, in batches whose items share a key.

    The oldest batch is yielded incomplete if more than `MAX_PENDING_ITEMS` or `MAX_PENDING_BYTES` are pending.

    Args:
        items: The items, read lazily.
        get_key: Returns what the items of a batch must have in common, such as their shape.
        get_batch_size: Returns the size of a full batch of such items.
        count_bytes: Returns the memory that an item holds.
    """
    groups: dict[Hashable, list[Item]] = {}
    item_count = byte_count = 0

    def pop_group(key: Hashable) -> list[Item]:
        nonlocal item_count, byte_count
        group = groups.pop(key)
        item_count, byte_count = item_count - len(group), byte_count - sum(map(count_bytes, group))
        return group

    for item in items:
        key = get_key(item)
        groups.setdefault(key, []).append(item)
        item_count, byte_count = item_count + 1, byte_count + count_bytes(item)
        if len(groups[key]) >= get_batch_size(item):
            yield pop_group(key)
        while item_count > MAX_PENDING_ITEMS or byte_count > MAX_PENDING_BYTES:
            yield pop_group(next(iter(groups)))
    yield from groups.values()
