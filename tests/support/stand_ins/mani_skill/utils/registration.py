from types import SimpleNamespace

import gymnasium
import numpy as np
import sapien
import torch
from gymnasium import spaces

scenes = []  # all that were built


class Slide(gymnasium.Env):
    """A puck is pushed along a line, and succeeds beyond `goal`. It observes its position and the episode's steps.

    It returns the same tensors at every call. A partial reset on the GPU disturbs what the other envs observe.
    """

    control_timestep = 0.05
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs=1, obs_mode="state", render_mode=None, sim_backend="auto", render_backend="gpu"):
        on_gpu = num_envs > 1 if sim_backend == "auto" else "cpu" not in sim_backend
        if not on_gpu and num_envs > 1:
            raise RuntimeError("Cannot set the sim backend to 'cpu' and have multiple environments.")
        if on_gpu and any(scene.device.type == "cpu" for scene in scenes):
            raise RuntimeError("GPU PhysX can only be enabled once before any other code involving PhysX")
        if obs_mode not in ("state", "rgb"):
            raise NotImplementedError(f"Unsupported obs mode: {obs_mode}.")
        sapien.render.RenderMaterial(base_color=[1, 0, 0, 1]).set_metallic(0)
        scenes.append(self)
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.render_backend = render_backend
        self.goal = 0.8
        self.is_closed = False
        self.device = torch.device("cuda:0" if on_gpu else "cpu")
        self.elapsed_steps = torch.zeros(num_envs, dtype=torch.int32, device=self.device)
        self._position = torch.zeros(num_envs, device=self.device)
        self._obs = torch.zeros(num_envs, 2, device=self.device)
        self._rng = np.random.default_rng(2022)
        self._has_camera = obs_mode == "rgb"
        state = spaces.Box(-np.inf, np.inf, (2,))
        camera = spaces.Dict(rgb=spaces.Box(0, 255, (16, 16, 3), np.uint8))
        self.single_observation_space = spaces.Dict(agent=state, sensor_data=camera) if self._has_camera else state

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        env_idx = (options or {}).get("env_idx", torch.arange(self.num_envs, device=self.device))
        starts = self._rng.uniform(-0.5, 0.5, len(env_idx)).astype(np.float32)
        self._position.index_copy_(0, env_idx, torch.tensor(starts, device=self.device))
        self.elapsed_steps.index_fill_(0, env_idx, 0)
        obs = self._observe()
        self._obs[:, 0] += 0.01 * self.elapsed_steps
        return obs, {"reconfigure": False}

    def step(self, action):
        assert action.shape == (self.num_envs, 1) and action.device == self._obs.device
        self._position += 0.5 * action[:, 0]
        self.elapsed_steps += 1
        info = {"elapsed_steps": self.elapsed_steps, "success": self._position > self.goal}
        return self._observe(), self._position, info["success"].clone(), torch.zeros_like(info["success"]), info

    def render(self):
        assert self.render_backend != "none"
        return self._frames()

    def close(self):
        self.is_closed = True

    def _observe(self):
        self._obs[:, 0] = self._position
        self._obs[:, 1] = self.elapsed_steps
        if not self._has_camera:
            return self._obs
        return {"agent": self._obs, "sensor_data": {"rgb": self.render()}}

    def _frames(self):
        shades = (128 + 20 * self._position).to(torch.uint8)
        return shades.view(-1, 1, 1, 1) + torch.arange(48, dtype=torch.uint8, device=self.device).view(
            1, 16, 1, 3
        ).expand(1, 16, 16, 3)


REGISTERED_ENVS = {name: SimpleNamespace(max_episode_steps=6) for name in ("Slide-v1", "SlideYCB-v1")}


def make(env_id, **kwargs):
    if "YCB" in env_id:
        input("Would you like to download them now? (y|n): ")
    return Slide(**kwargs)
