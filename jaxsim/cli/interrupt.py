"""Stopping at once on Ctrl-C. Python runs no handler while compiled code runs, and at exit it would wait for XLA."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from jaxsim import files

_INTERRUPTED = 128 + signal.SIGINT
_PATIENCE_S = 1.0  # For the command to unwind by itself.
_ERASE_LINE_AND_SHOW_CURSOR = "\r\x1b[2K\x1b[?25h"


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
    """End the process within a second of Ctrl-C, whatever the block is doing."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.fileno())
    threading.Thread(target=_watch, args=(receiver,), daemon=True).start()
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        if getattr(stop, "code", _INTERRUPTED) == _INTERRUPTED:
            _exit()
        raise
    finally:
        signal.set_wakeup_fd(-1)
        sender.close()


def _watch(receiver: socket.socket) -> None:
    """Wait for the signal numbers that Python writes to its wake-up socket."""
    with receiver:
        while numbers := receiver.recv(64):
            if signal.SIGINT in numbers:
                time.sleep(_PATIENCE_S)
                _exit()


def _exit() -> NoReturn:
    """Delete half-written files, restore the terminal, and exit without any clean-up of Python's."""
    for draft in list(files.drafts):
        draft.unlink(missing_ok=True)
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), _ERASE_LINE_AND_SHOW_CURSOR.encode())
    os._exit(_INTERRUPTED)
