"""A pool of processes in which one that dies costs only the item that it was working on."""

import multiprocessing
import queue
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed


def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))  # CUDA and OpenMP do not survive a fork


class Workers:
    def __init__(self, count):
        self.count, self.idle = count, queue.LifoQueue()
        for _ in range(count):
            self.idle.put(_process())

    def results(self, function, items):
        """Each item with its result or its exception, as they finish."""
        threads = ThreadPoolExecutor(self.count)
        try:
            pending = {threads.submit(self._attempt, function, item): item for item in items}
            for done in as_completed(pending):
                yield pending[done], done.result()
        finally:
            threads.shutdown(cancel_futures=True)

    def close(self):
        while not self.idle.empty():
            self.idle.get().shutdown()

    def _attempt(self, function, item):
        process = self.idle.get()
        try:
            return process.submit(function, item).result()
        except Exception as error:
            process.shutdown()  # even if it lives, a fault may have spoilt its GPU context
            process = _process()
            return error
        finally:
            self.idle.put(process)
