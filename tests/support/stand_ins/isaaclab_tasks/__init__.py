"""The stand-in's tasks, which are registered on import."""

import gymnasium
from isaaclab import RELEASE, app

if RELEASE == 2 and not app.launches:
    raise ModuleNotFoundError("No module named 'omni'", name="omni")

for name, entry in {"Isaac-Cartpole-v0": "Cart", "Isaac-Cartpole-Direct-v0": "DirectCart"}.items():
    gymnasium.register(
        name,
        f"isaaclab.envs:{entry}",
        disable_env_checker=True,
        kwargs={"env_cfg_entry_point": "isaaclab.envs:CartCfg"},
    )
