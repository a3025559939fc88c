"""Turning SIGTERM and SIGINT (Ctrl-C) into a request to stop."""

import os
import signal
import threading
from typing import Any, Self

from i2i_zoo.engine.distributed import all_reduce_max


class StopSignals:
    """A context that defers a signal until its exit, which then raises `KeyboardInterrupt` or `SystemExit`.

    A second SIGINT interrupts immediately. A second SIGTERM does not, since a launcher and a job scheduler each
    send one.

    Attributes:
        received_signal: The number of the latest signal, or 0.
    """

    def __init__(self) -> None:
        self.received_signal = 0
        self.previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGINT, signal.SIGTERM
            self.previous_handlers = {number: signal.signal(number, self._handle_signal) for number in numbers}
        return self

    def _handle_signal(self, number: int, frame: Any) -> None:
        if number == self.received_signal == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            # `print` is not reentrant, and the signal may have interrupted it.
            os.write(2, b"\nFinishing the step, to save it. Ctrl-C again quits without saving.\n")
        self.received_signal = number

    def is_stop_requested(self) -> bool:
        """Return whether any process has received a signal. All processes must call this together."""
        number = all_reduce_max(self.received_signal)
        self.received_signal = self.received_signal or number
        return bool(number)

    def __exit__(self, exception_type: Any, *exception_info: Any) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if self.received_signal and exception_type is None:
            raise KeyboardInterrupt if self.received_signal == signal.SIGINT else SystemExit(128 + self.received_signal)
