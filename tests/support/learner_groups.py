"""Several learners on threads of one process."""

from concurrent.futures import ThreadPoolExecutor


def together(function, *arguments):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, *arguments))
