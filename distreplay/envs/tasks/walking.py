"""A curriculum for EnvPool's Go1 joystick tasks, whose own reward does not lead a small learner to a gait."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

# Places in `privileged_state`. Legs come in the order front right, front left, rear right, rear left.
COMMAND = slice(45, 47)  # the joystick's forward and sideways speeds
COMMANDED_TURN = 47
TURN = 50
VELOCITY = slice(57, 59)
JOINTS = slice(63, 75)  # each leg's hip, thigh and calf, from the standing pose
CONTACTS = slice(99, 103)
AIR_SECONDS = slice(115, 119)
FRONT, OPPOSITE = [0, 1], [3, 2]  # the front legs, and the rear leg that trots with each

TERM = "reward_"  # starts the name of each term of the env's reward in the info
MOVING_COSTS = ("reward_feet_clearance", "reward_feet_height", "reward_feet_slip", "reward_energy")
STEP_SECONDS = 0.02  # by which the env multiplies the sum of the terms
USUAL_HELP = 2.5  # about what a good step gains, as a multiple of its own reward


class EasierWalking(VectorWrapper):
    """Adds `assist` times a reward that leads from standing to a trot. At 0, the reward is the env's own."""

    def __init__(self, env: VectorEnv, assist: float = 0.0) -> None:
        super().__init__(env)
        self.assist = assist

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        if self.assist:
            is_step = info["elapsed_step"] > 0
            easier = easier_reward(obs["privileged_state"], info, self.assist)
            reward = np.where(is_step, easier, 0).astype(reward.dtype)
        return obs, reward, terminated, truncated, info


def easier_reward(state: np.ndarray, info: dict[str, np.ndarray], assist: float) -> np.ndarray:
    """It is clipped at 0, as the env's is. A good step pays about the same at every level."""
    own = sum(term for name, term in info.items() if name.startswith(TERM))
    following = 1.5 * progress(state) + 0.7 * turning(state)
    gait = 0.7 * trotting(state) - 1.5 * asymmetry(state) + info["reward_pose"]
    forgiven = -0.7 * sum(info[name] for name in MOVING_COSTS)
    alive = 0.7  # keeps a noisy step above the clip
    total = own + assist * (following + gait + forgiven + alive)
    return STEP_SECONDS * total.clip(min=0) / (1 + assist * USUAL_HELP)


def progress(state: np.ndarray) -> np.ndarray:
    """The share of the commanded velocity that is reached. Unlike the env's bell curve, it has a slope everywhere."""
    command = state[:, COMMAND]
    error = np.linalg.norm(state[:, VELOCITY] - command, axis=1)
    return (1 - error / np.linalg.norm(command, axis=1).clip(min=0.5)).clip(min=-1)


def turning(state: np.ndarray) -> np.ndarray:
    """1 at the commanded rate of turning, and 0 at 1.5 rad/s from it."""
    error = np.abs(state[:, TURN] - state[:, COMMANDED_TURN])
    return (1 - error / 1.5).clip(min=-1)


def trotting(state: np.ndarray) -> np.ndarray:
    """1 while just one diagonal pair of feet has been in the air for 0.08 to 0.26 s, and less before that."""
    is_down = state[:, CONTACTS] > 0.5
    is_diagonal = (is_down[:, FRONT] == is_down[:, OPPOSITE]).all(1) & (is_down[:, 0] != is_down[:, 1])
    seconds = state[:, AIR_SECONDS].max(1)
    return (is_diagonal & (seconds < 0.26)) * (seconds / 0.08).clip(max=1)


def asymmetry(state: np.ndarray) -> np.ndarray:
    """The squared differences between the thighs and the calves of legs that trot together."""
    legs = state[:, JOINTS].reshape(-1, 4, 3)[:, :, 1:]
    return np.square(legs[:, FRONT] - legs[:, OPPOSITE]).sum((1, 2))
