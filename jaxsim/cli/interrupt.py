"""Ctrl-C, which Python does not hear while compiled code runs, and which XLA would outlast at exit."""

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
    heard, told = socket.socketpair()
    told.setblocking(False)
    signal.set_wakeup_fd(told.fileno())
    threading.Thread(target=_watch, args=(heard,), daemon=True).start()
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        if getattr(stop, "code", _INTERRUPTED) == _INTERRUPTED:
            _exit()
        raise
    finally:
        signal.set_wakeup_fd(-1)
        told.close()


def _watch(heard: socket.socket) -> None:
    with heard:
        while numbers := heard.recv(64):
            if signal.SIGINT in numbers:
                time.sleep(_PATIENCE_S)
                _exit()


def _exit() -> NoReturn:
    for draft in list(files.drafts):
        draft.unlink(missing_ok=True)
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), _ERASE_LINE_AND_SHOW_CURSOR.encode())
    os._exit(_INTERRUPTED)
