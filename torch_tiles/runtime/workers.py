"""Other processes that generate PTX, so that the kernels of a large graph compile side by side.

They only save time. The caller compiles a kernel itself if no worker is ready for it yet, or if anything goes wrong in
one, and so meets the real error.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import select
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # this file is also the workers' program, which must start without importing the package
    from torch_tiles import ir

T = TypeVar("T")
_MOST_WORKERS = 8  # more would wait for the front end, which feeds them
_IDLE_SECONDS = 60
_own = threading.local()  # each thread of the pool talks to one process


def worker_count() -> int:
    """One core is left to the caller. A single worker would not repay its start."""
    spare = len(os.sched_getaffinity(0)) - 1 if sys.platform == "linux" else 0
    return min(spare, _MOST_WORKERS) if spare > 1 else 0


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """A thread takes no kernel until its process is ready, so until then the caller can take it back."""
    return ThreadPoolExecutor(worker_count(), "torch_tiles-worker", initializer=_ask, initargs=(pickle.dumps(None),))


os.register_at_fork(after_in_child=_pool.cache_clear)


def generate_later(
    function: ir.Function, arch: int, libdevice: Path | None, then: Callable[[Any], T]
) -> Future[T | None]:
    """What `then` makes of the PtxKernel, or None."""
    request = pickle.dumps((function, arch, libdevice))
    return _pool().submit(lambda: (code := _ask(request)) and then(code))


def _start() -> Popen[bytes]:
    command = [sys.executable, "-P", __file__]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)
    atexit.register(_stop, process, os.getpid())
    return process


def _stop(process: Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()


def _ask(request: bytes) -> Any:
    try:
        if not hasattr(_own, "process") or _own.process.poll() is not None:
            _own.process = _start()
        _own.process.stdin.write(request)
        _own.process.stdin.flush()
        return pickle.load(_own.process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        return None


def _serve() -> None:
    """IR in on standard input, PTX out on standard output, until the worker fails or idles."""
    # The package's own __init__ imports PyTorch, which takes seconds and which code generation does without.
    package = sys.modules["torch_tiles"] = types.ModuleType("torch_tiles")
    package.__path__ = [str(Path(__file__).parent.parent)]
    from torch_tiles.codegen import nvptx
    from torch_tiles.codegen.nvptx.libdevice import PATH_VARIABLE

    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        code = None  # which answers whether the worker is ready
        if request := pickle.load(sys.stdin.buffer):
            function, arch, libdevice = request
            os.environ[PATH_VARIABLE] = str(libdevice or "")
            code = nvptx.compile_function(function, arch)
        pickle.dump(code, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
