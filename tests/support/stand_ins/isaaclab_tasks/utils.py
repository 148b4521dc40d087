import gymnasium
from gymnasium.envs.registration import load_env_creator
from isaaclab import RELEASE


def parse_env_cfg(task_name, device="cuda:0", num_envs=None, use_fabric=None, **newer):
    assert newer.keys() <= ({"overrides"} if RELEASE == 3 else set())
    cfg = load_env_creator(gymnasium.spec(task_name.split(":")[-1]).kwargs["env_cfg_entry_point"])()
    cfg.overrides = newer.get("overrides", [])
    cfg.sim.device = device
    if num_envs is not None:
        cfg.scene.num_envs = num_envs
    return cfg
