import threading
from concurrent.futures import ThreadPoolExecutor

THREADS = 4


def together(work):
    """The results of `work(0)`, `work(1)` and so on, in threads that start at the same moment."""
    barrier = threading.Barrier(THREADS)

    def start(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))
