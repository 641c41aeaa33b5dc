"""A file is written whole or not at all."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from jaxsim import files


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    files.write_whole(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "out") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}


STUCK_WHILE_WRITING = """
import hashlib, sys
from jaxsim import cli, files

def command():
    with files.replacing(sys.argv[1]):
        print(flush=True)
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # As deaf to signals as a compiled loop, for many minutes.

cli.app = command
cli.main()
"""


def test_ctrl_c_stops_compiled_code_with_no_traceback_and_no_file(tmp_path):
    arguments = [sys.executable, "-c", STUCK_WHILE_WRITING, tmp_path / "out"]
    as_on_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=as_on_a_terminal
    ) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stdout.read()) == (130, b"")
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())


def test_writing_keeps_a_link_a_link_and_a_pipe_a_pipe(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    files.write_whole(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.write_whole(tmp_path / "pipe", "text")
        assert reader.read() == "text"
