"""What a service offers to the routes, whatever its model does."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from optimum_neuron_nxd.errors import OverloadedError

Result = TypeVar("Result")
_THREADS = 4


class Front:
    """Made and used on the event loop."""

    def __init__(self, capacity: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_THREADS, "request")
        self._preparing, self._most_preparing = 0, capacity + _THREADS

    async def aside(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run on another thread what would stall the streams and /ping."""
        return await self._loop.run_in_executor(self._threads, work, *arguments)

    async def prepare(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """`aside`, for requests that are not in the model's queue yet and so need a bound of their own."""
        if self._preparing >= self._most_preparing:
            raise OverloadedError("Too many requests are waiting to be read. Try again shortly.")
        self._preparing += 1
        try:
            return await self.aside(work, *arguments)
        finally:
            self._preparing -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
