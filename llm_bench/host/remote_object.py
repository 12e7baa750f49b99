"""An object in a process of its own, such as a trainer. Neither side waits for a partner that has died."""

from __future__ import annotations

import contextlib
import multiprocessing
import pkgutil
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any

from llm_bench.errors import BenchError, RunError, describe


def _serve(pipe: Connection, target: str, args: tuple[Any, ...]) -> None:
    """Answers once when the object is made, and once for each call. A failure is sent as the answer."""
    with contextlib.suppress(EOFError, ConnectionError):  # The other side has gone.
        try:
            instance = pkgutil.resolve_name(target)(*args)
        except Exception as error:
            pipe.send(_report(error))
            pipe.recv()  # Ends when the other side, having read the error, closes the pipe.
            return
        pipe.send(None)
        while True:
            method, args = pipe.recv()
            try:
                answer = getattr(instance, method)(*args)
            except Exception as error:
                answer = _report(error)
            pipe.send(answer)


def _report(error: Exception) -> Exception:
    """Prints the traceback, and returns what to send. Another library's exception may not survive pickling."""
    traceback.print_exc()
    if isinstance(error, BenchError):
        return error
    return RuntimeError(describe(error))


class RemoteObject:
    """`target` names the class, so that only the other process imports it."""

    def __init__(self, role: str, target: str, *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.role = role
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, target, args))
        self.process.start()
        theirs.close()
        try:
            self.result()  # waits until the object is made
        except BaseException:
            self.close()
            raise

    def begin(self, method: str, *args: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `result` reports the death
            self._pipe.send((method, args))

    def result(self) -> Any:
        try:
            ready = wait([self._pipe, self.process.sentinel])
            if self._pipe not in ready:
                raise EOFError
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(timeout=5)
            raise RunError(f"the {self.role} died with status {self.process.exitcode}") from None
        if isinstance(answer, BenchError):
            raise answer
        if isinstance(answer, Exception):
            raise RunError(f"the {self.role} failed: {answer}")
        return answer

    def call(self, method: str, *args: Any) -> Any:
        self.begin(method, *args)
        return self.result()

    def close(self) -> None:
        self._pipe.close()
        self.process.join(timeout=3)
        self.process.kill()
        self.process.join()
