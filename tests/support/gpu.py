"""The tests' CUDA device. It is simulated, and lives in a process of its own for good."""

import gc
import inspect
import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, wraps

CARD = "H200"  # the card of the recordings in data/


class Refused(Exception):
    pass


class _Listener:
    def on_out_of_memory(self, requested, levels):
        pass

    def on_many_operators(self):
        pass

    def refuse(self, why):
        raise Refused(why)

    def on_placeholders(self):
        pass


@cache
def device():
    from memprof.allocator.gpus import find_gpu
    from memprof.simulation import setup

    return setup.install(find_gpu(CARD), 1, _Listener())


@cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=device)


@cache
def _names_in(file):
    return runpy.run_path(file)


def _call(file, name, arguments, options):
    function = inspect.unwrap(_names_in(file)[name])
    gc.collect()
    gc.freeze()  # so that the next collection, and record(), need not walk through libraries
    device().reset()
    return function(*arguments, **options)


def on_gpu(function):
    """Runs a test, or a function that returns plain data, with an empty simulated `cuda:0`."""

    @wraps(function)
    def there(*arguments, **options):
        where = inspect.getfile(function), function.__name__
        try:
            return _pool().submit(_call, *where, arguments, options).result()
        except BrokenProcessPool:
            _pool.cache_clear()
            raise

    return there
