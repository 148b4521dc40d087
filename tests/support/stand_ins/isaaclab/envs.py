import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from isaaclab import RELEASE, app


class CartCfg:
    def __init__(self):
        self.seed = None
        self.decimation = 2
        self.episode_length_s = 0.7
        self.is_finite_horizon = False
        self.sim = SimpleNamespace(dt=0.05, device="cuda:0")
        self.scene = SimpleNamespace(num_envs=4096)
        self.events = SimpleNamespace(reset=SimpleNamespace(params={"position_range": (-0.5, 0.5)}))
        self.overrides = []
        if RELEASE == 3:
            self.compute_final_obs = False


class Cart(gymnasium.Env):
    """A manager-based task. A cart is pushed along a line, and falls off beyond ±1. It is paid for staying at 0.

    The policy sees its position and the last action, and the critic the env's index and the steps of its episode.
    `history` has what each step truly was.
    """

    is_vector_env = True
    metadata = {"render_modes": [None, "human", "rgb_array"]}  # noqa: RUF012
    instance = None
    built = 0
    early = 0  # steps before its limit at which it times out

    def __init__(self, cfg, render_mode=None, **kwargs):
        assert app.launches and not app.closed, "Isaac Sim is not running."
        if Cart.instance is not None:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        Cart.instance = self
        Cart.built += 1
        self.cfg = cfg
        self.num_envs = cfg.scene.num_envs
        self.device = cfg.sim.device
        self.step_dt = cfg.sim.dt * cfg.decimation
        self.extras = {}
        self.history = []
        unbounded = {name: spaces.Box(-np.inf, np.inf, (2,)) for name in ("policy", "critic")}
        self.single_observation_space = spaces.Dict(unbounded)
        self.single_action_space = spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = gymnasium.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(self.single_action_space, self.num_envs)
        self.episode_length_buf = self._zeros(dtype=torch.long)
        self.reward_buf = self._zeros()
        self.reset_terminated = self._zeros(dtype=torch.bool)
        self.reset_time_outs = self._zeros(dtype=torch.bool)
        self.obs_buf = {"policy": self._zeros(2), "critic": self._zeros(2)}
        self._cart = self._zeros(2)
        self._rng = np.random.default_rng(cfg.seed)

    @property
    def max_episode_length(self):
        return math.ceil(self.cfg.episode_length_s / self.step_dt)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._reset_idx(torch.arange(self.num_envs, device=self.device))
        return self._observe(), self.extras

    def step(self, action):
        before = _copied(self._observe())
        push = action.to(self.device)[:, 0]
        self._cart[:, 0] += 0.4 * push
        self._cart[:, 1] = push
        self.episode_length_buf += 1
        self.reset_terminated[:] = self._cart[:, 0].abs() > 1
        self.reset_time_outs[:] = self.episode_length_buf >= self.max_episode_length - self.early
        self.reward_buf[:] = 1 - self._cart[:, 0].abs()
        results = (self.reward_buf, self.reset_terminated, self.reset_time_outs)
        self.history.append((before, action.clone(), _copied(self._observe()), *(x.clone() for x in results)))
        ended = (self.reset_terminated | self.reset_time_outs).nonzero().squeeze(-1)
        if len(ended):
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = self._observe()  # it stays there through later steps
            self._reset_idx(ended)
        return self._observe(), *results, self.extras

    def close(self):
        Cart.instance = None

    def _observe(self):
        self.obs_buf["policy"][:] = self._cart
        self.obs_buf["critic"][:, 0] = torch.arange(self.num_envs, device=self.device)
        self.obs_buf["critic"][:, 1] = self.episode_length_buf
        return self._given(self.obs_buf)

    def _given(self, buffers):
        return _copied(buffers)

    def _reset_idx(self, env_ids):
        self.extras["log"] = {"Episode_Reward/centred": self.reward_buf.mean(), "Episode_Termination/any": len(env_ids)}
        starts = np.zeros((len(env_ids), 2), np.float32)
        starts[:, 0] = self._rng.uniform(*self.cfg.events.reset.params["position_range"], len(env_ids))
        self._cart.index_copy_(0, env_ids, torch.tensor(starts, device=self.device))
        self.episode_length_buf.index_fill_(0, env_ids, 0)

    def _zeros(self, *shape, dtype=torch.float32):
        return torch.zeros(self.num_envs, *shape, dtype=dtype, device=self.device)


class DirectCart(Cart):
    """A direct task. It returns the same buffers at every call, and times out a step early, as most of those do."""

    early = 1

    def _given(self, buffers):
        return buffers


def _copied(obs):
    return {name: leaf.clone() for name, leaf in obs.items()}
