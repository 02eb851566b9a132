"""Putting off Ctrl-C and SIGTERM until a pass over images has saved its work."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """While entered, it only notes a signal. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._handlers = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


def exit_status(number: int) -> int:
    """What a shell reports for a process that the signal ended."""
    return 128 + number


def leave_signals_to_parent(worker: int) -> None:
    """For a loader's workers, which a terminal or a scheduler signals along with their parent.

    Their death would end the parent in mid-step. The parent itself can still terminate them.
    """

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=wait_for_parent, daemon=True).start()
