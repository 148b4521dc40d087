"""The sizes of a run that follow from its number of envs.

Up to `FEW` envs keep an agent's own. From `MANY` on they are those of FlashSAC and FastSAC: a batch has two rows for
each env, and each step is drawn four times. In between, the updates for each step fall geometrically.
"""

import math
from dataclasses import dataclass, replace

FEW = 16
MANY = 1024
ROWS_EACH = 2  # of a batch, for each env
DRAWS = 4  # of each step, at least
LARGEST_BATCH = 8192
LARGEST_IMAGE_BATCH = 512
WARM_UP_EACH = 10  # steps of each env
EPISODES_EACH = 5  # that the budget gives each env, at least
LONGEST_EPISODE = 1000  # steps, as far as the budget goes
CAPACITY_EACH = 1024  # observations of each env, where memory allows
PIECE_ROWS = 64  # that the replay must hold of each env, if episodes are cut into pieces
TURNS = 4  # steps of training for each of an evaluation, on an exclusive env
REPLAY_BYTES = 4_000_000_000


@dataclass(frozen=True, kw_only=True)
class Sizes:
    batch_size: int
    updates_per_step: float
    env_steps: int
    every_steps: int  # between evaluations
    min_size: int = 1000
    capacity: int = 1_000_000


def scaled(own: Sizes, *, envs: int, row_bytes: int, images: bool, episode: int | None, whole: bool) -> Sizes:
    """Scale an agent's `own` sizes. An `episode` has at most so many steps, and the replay may need it `whole`."""
    fitting = max(REPLAY_BYTES // row_bytes // 1000, 2) * 1000
    episode = episode or LONGEST_EPISODE
    if envs <= FEW:
        return replace(own, capacity=min(own.capacity, fitting))

    largest = LARGEST_IMAGE_BATCH if images else LARGEST_BATCH
    batch_size = min(max(own.batch_size, 2 ** round(math.log2(ROWS_EACH * envs))), largest)
    way = min(math.log(envs / FEW, MANY / FEW), 1)
    ratio = own.updates_per_step ** (1 - way) * (DRAWS / ROWS_EACH / MANY) ** way
    ratio = float(f"{max(ratio, DRAWS / batch_size):.2g}")
    # Fewer updates for each step need more steps, though not in proportion, as each update learns from newer ones.
    env_steps = own.env_steps * (own.updates_per_step / ratio) ** (2 / 3)
    env_steps = max(env_steps, EPISODES_EACH * envs * min(episode, LONGEST_EPISODE))
    min_size = max(own.min_size, WARM_UP_EACH * envs)
    least = 2 * envs * (episode + 1 if whole else PIECE_ROWS)
    capacity = max(min(max(own.capacity, CAPACITY_EACH * envs), fitting), least)
    return Sizes(
        batch_size=batch_size,
        updates_per_step=ratio,
        env_steps=_rounded(env_steps),
        every_steps=_rounded(env_steps * own.every_steps / own.env_steps),
        min_size=_rounded(min_size),
        capacity=_rounded(capacity),
    )


def taking_turns(sizes: Sizes, episodes: int, episode: int | None) -> Sizes:
    """Space out evaluations that hold up training, so that they play a fifth of the steps. At least four remain."""
    every_steps = min(TURNS * episodes * (episode or LONGEST_EPISODE), sizes.env_steps / TURNS)
    return replace(sizes, every_steps=max(sizes.every_steps, _rounded(every_steps)))


def _rounded(count: float) -> int:
    """To two digits."""
    return int(float(f"{count:.2g}"))
