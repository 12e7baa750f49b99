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
    method, instance = "", None
    with contextlib.suppress(EOFError, ConnectionError):  # the other side has gone
        while True:
            try:
                if instance is None:
                    instance, answer = pkgutil.resolve_name(target)(*args), None
                else:
                    answer = getattr(instance, method)(*args)
            except Exception as error:
                traceback.print_exc()
                answer = error if isinstance(error, BenchError) else RuntimeError(describe(error))
            pipe.send(answer)
            method, args = pipe.recv()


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
            self.result()
        except BaseException:
            self.close()
            raise

    def begin(self, method: str, *args: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `result` reports the death
            self._pipe.send((method, args))

    def result(self) -> Any:
        try:
            if self._pipe not in wait([self._pipe, self.process.sentinel]):
                raise EOFError
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            raise RunError(f"the {self.role} died with status {self.process.exitcode}") from None
        if isinstance(answer, Exception):
            raise answer if isinstance(answer, BenchError) else RunError(f"the {self.role} failed: {answer}")
        return answer

    def call(self, method: str, *args: Any) -> Any:
        self.begin(method, *args)
        return self.result()

    def close(self) -> None:
        self._pipe.close()
        self.process.join(3)
        self.process.kill()
        self.process.join()
