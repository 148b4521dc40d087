"""Fitting a state-free action prior to the actions of some episodes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.actions import BoxActions
from distreplay.agents.optimizers import Adam
from distreplay.agents.prior.file import Prior
from distreplay.agents.prior.flow import Flow
from distreplay.core.errors import InputError
from distreplay.core.spaces import Leaf, Space
from distreplay.core.validation import whole

UPDATES = 1500
MAX_HISTORY = 4096
MAX_UPDATES = 10**9
LAYERS = 5
HIDDEN = (64,)
BATCH = 256
LR = 3e-3
HELD_OUT = 0.1
SCORED_ROWS = 20_000
# Scripted actions repeat exactly, and a flow would chase their infinite density. Both are in -1..1 units.
BLUR = 0.03  # the deviation of the noise on every action
OVERHANG = 0.2  # an action on a bound is spread this far beyond it; drawing clips it back


def fit_prior(
    actions: Sequence[np.ndarray],
    action: Space,
    *,
    history: int = 1,
    updates: int = UPDATES,
    seed: int = 0,
) -> tuple[Prior, dict[str, float]]:
    """Fit a flow by maximum likelihood to `actions`, one (T, *action) for each episode.

    The report has `train_log_likelihood` and `held_out_log_likelihood`, in nats a step of blurred actions scaled
    to -1..1, and `train_steps` and `held_out_steps`. Torch's global generator is left as it was.
    """
    whole("history", history, most=MAX_HISTORY)
    whole("updates", updates, most=MAX_UPDATES)
    whole("seed", seed, least=0, most=2**64 - 1)
    if action.tree["kind"] != "box" or not (leaf := action.leaves[action.root]).bounded:
        raise InputError(f"A prior needs Box actions with finite bounds, not {action}. Use another dataset.")
    episodes = [_rows(episode, index, leaf, history) for index, episode in enumerate(actions)]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        train, held_out = _split([rows for rows in episodes if len(rows)])
        flow = Flow(leaf.low.size, history, LAYERS, HIDDEN)
        adam = Adam(flow.parameters(), LR, grad_clip=5.0)
        for done in range(1, updates + 1):
            loss = -_log_likelihood(flow, train[torch.randint(len(train), (BATCH,))])
            adam.minimize(loss)
            adam.lr.value = LR * (1 + math.cos(math.pi * done / updates)) / 2
        report: dict[str, float] = {}
        for name, rows in (("train", train), ("held_out", held_out)):
            scored = rows[torch.randperm(len(rows))[:SCORED_ROWS]]
            report[f"{name}_log_likelihood"] = _log_likelihood(flow, scored).item()
            report[f"{name}_steps"] = len(rows)
    arrays = {name: x.numpy().copy() for name, x in flow.state_dict().items()}
    return Prior(int(history), leaf.shape, leaf.low.tolist(), leaf.high.tolist(), LAYERS, HIDDEN, arrays), report


def _rows(episode: np.ndarray, index: int, leaf: Leaf, history: int) -> Tensor:
    """Return an episode's training rows (T, h+1, A) in -1..1: the h past actions, then the action itself."""
    episode = np.asarray(episode, np.float64)
    if episode.ndim == 0 or episode.shape[1:] != leaf.shape:
        raise InputError(
            f"The actions of episode {index} have shape {episode.shape}, but the space needs one action of "
            f"shape {leaf.shape} for each step. Give the space that they were recorded in."
        )
    if not np.isfinite(episode).all():
        raise InputError(f"The actions of episode {index} hold NaN or infinity. Leave that episode out.")
    padded = np.concatenate([np.zeros((history, *leaf.shape)), episode.clip(leaf.low, leaf.high)])
    unit = BoxActions(leaf).from_env(torch.from_numpy(padded))
    return unit[torch.arange(len(episode))[:, None] + torch.arange(history + 1)]


def _split(episodes: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Rows to train on, and rows to hold out: whole episodes, or the end of the only one."""
    if (steps := sum(map(len, episodes))) < 2:
        raise InputError(f"A prior needs at least 2 steps, and the data has {steps}. Collect more episodes.")
    if len(episodes) == 1:
        held = math.ceil(HELD_OUT * steps)
        return episodes[0][:-held], episodes[0][-held:]
    shuffled = [episodes[index] for index in torch.randperm(len(episodes)).tolist()]
    held = math.ceil(HELD_OUT * len(episodes))
    return torch.cat(shuffled[held:]), torch.cat(shuffled[:held])


def _log_likelihood(flow: Flow, rows: Tensor) -> Tensor:
    action = rows[:, -1]
    past = rows[:, :-1].flatten(1)
    outward = action.sign() * (action.abs() > 1 - 1e-4)
    blurred = action + BLUR * torch.randn_like(action) + OVERHANG * outward * torch.rand_like(action)
    return flow.log_prob(blurred, past).mean()
