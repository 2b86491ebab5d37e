"""A sanitized library in a process of its own, so that a fault fails one test and is reported."""

import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress

from native import build
from native.library import Library


class Crash(Exception):
    """The process died. The message is what it printed."""


class Worker:
    """Has the methods of Library. After a crash, the next call starts a new process."""

    def __init__(self, path):
        self._path = path
        self._process = None

    def run(self, *arguments, **keywords):
        return self._call("run", arguments, keywords)

    def use_target(self, name):
        return self._call("use_target", (name,), {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process is not None:
            self._stop()

    def _start(self):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "native.worker", self._path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=build.HERE.parent,
            env=build.sanitizer_environment() | {"OPENBLAS_NUM_THREADS": "1"},
        )

    def _stop(self):
        """Returns what the process printed."""
        self._process.kill()
        self._process.communicate()
        self._process = None
        with self._log as log:
            log.seek(0)
            return log.read()

    def _call(self, *request):
        if self._process is None:
            self._start()
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise Crash(self._stop()) from None
        if isinstance(result, Exception):
            raise result
        return result


def _serve(library):
    with suppress(EOFError):
        while True:
            method, arguments, keywords = pickle.load(sys.stdin.buffer)
            try:
                result = getattr(library, method)(*arguments, **keywords)
            except Exception as error:
                result = error
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(Library(sys.argv[1]))
