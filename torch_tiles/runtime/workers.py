"""Other processes that generate PTX, so that the kernels of a large graph compile side by side.

They only save time. Whatever goes wrong in one, the caller compiles that kernel itself, and so meets the real error.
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
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # this file is also the workers' program, which must start without importing the package
    from torch_tiles import ir

_MOST_WORKERS = 8  # more would wait for the front end, which feeds them
_IDLE_SECONDS = 60
_own = threading.local()  # each thread of the pool talks to one process


def worker_count() -> int:
    """One core is left to the caller. A single worker would not repay its start."""
    spare = len(os.sched_getaffinity(0)) - 1 if sys.platform == "linux" else 0
    return min(spare, _MOST_WORKERS) if spare > 1 else 0


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_count(), thread_name_prefix="torch_tiles-worker")


os.register_at_fork(after_in_child=_pool.cache_clear)


def generate_later(function: ir.Function, arch: int, libdevice: Path | None) -> Future[Any]:
    """The PtxKernel, or None."""
    return _pool().submit(_ask, pickle.dumps((function, arch, libdevice)))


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
        function, arch, libdevice = pickle.load(sys.stdin.buffer)
        os.environ[PATH_VARIABLE] = str(libdevice or "")
        pickle.dump(nvptx.compile_function(function, arch), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
