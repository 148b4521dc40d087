"""`python -m distreplay.runtime.ray.head ARGUMENT...` is `ray start --head ARGUMENT...` for a batch job.

Its processes block the stop signals. So when a scheduler signals all of a job's processes, the run can still save.
"""

import sys

from distreplay.runtime.ray import compat
from distreplay.runtime.ray.local_cluster import stop_signals_blocked

if __name__ == "__main__":
    with stop_signals_blocked():
        compat.start_head(sys.argv[1:])
