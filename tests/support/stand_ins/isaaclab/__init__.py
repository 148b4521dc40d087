"""A stand-in for Isaac Lab, which needs NVIDIA's GPUs. It keeps the order of calls, the names and the traps.

It follows `app_launcher.py`, `manager_based_rl_env.py` and `direct_rl_env.py` of release 2.3.2, and those,
`sim_launcher.py` and `parse_cfg.py` of release 3. ISAACLAB_STAND_IN says which: 2 or 3.
"""

import os

RELEASE = int(os.environ["ISAACLAB_STAND_IN"])
