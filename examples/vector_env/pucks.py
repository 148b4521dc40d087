"""A batched simulator in torch: each env pushes a puck towards the origin, for 50 steps."""

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Pucks(VectorEnv):
    single_observation_space = spaces.Box(-1, 1, (2,))
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs, device="cpu"):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.device, self.generator = num_envs, device, torch.Generator(device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.position, self.steps = self.starts(), torch.zeros(self.num_envs, device=self.device)
        return self.position, {}

    def step(self, actions):
        final = (self.position + 0.1 * actions).clamp(-1, 1)
        distance = final.norm(dim=1)
        terminated, truncated = distance < 0.1, self.steps + 1 == 50
        ended = terminated | truncated
        self.position = torch.where(ended[:, None], self.starts(), final)
        self.steps = torch.where(ended, 0, self.steps + 1)
        return self.position, -distance, terminated, truncated, {"final_obs": final, "is_success": terminated}

    def starts(self):
        return 2 * torch.rand(self.num_envs, 2, generator=self.generator, device=self.device) - 1
