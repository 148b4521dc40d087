"""Stands in for the dashboard agent of a local cluster, as a raylet exits without one. It ends with its raylet."""

import os
import time

if __name__ == "__main__":
    raylet = os.getppid()
    while os.getppid() == raylet:
        time.sleep(1)
