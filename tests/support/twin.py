"""A slow, obvious buffer, and a world of episodes in which every observation can be told from every other.

The twin shares no code with the real buffer. It keeps whole episodes, and for each shard a list of what is held.
"""

from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

from distreplay import Derived, Episode, GoalMix, Hindsight, Masks, Prioritized, RewardClip, SequenceSpec

ENV_GOAL = -7.0  # in place of a serial number, on a goal that the env drew


# A goal is (place, serial number). Only the place counts, so that new goals are often reached.
def reached(achieved, desired, info):
    return achieved[..., 0] == desired[..., 0]


def goal_reward(achieved, desired, info):
    return 2.0 * reached(achieved, desired, info) - 1 - info["cost"]


def env_goals(n):
    return np.tile([1.0, ENV_GOAL], (n, 1))


def film(count, rng, shape=(32, 32)):
    """Dots on a background that is plain, striped or noise. Some frames repeat, and some are noise or black."""
    size = int(np.prod(shape))
    background = [np.full(size, 9), np.arange(size) // 8, rng.integers(0, 256, size)][rng.integers(3)]
    frames = np.tile(background.astype(np.uint8), (count, 1))
    for t, chance in enumerate(rng.random(count)):
        frames[t, rng.integers(size, size=3)] = rng.integers(0, 256, 3)
        if chance < 0.3:
            frames[t] = [frames[t - 1], rng.integers(0, 256, size), 0][int(chance * 10)]
    return frames.reshape(count, *shape)


@dataclass
class Options:
    shards: int = 1
    capacity: int = 60
    n_step: int = 3
    gamma: float = 0.9
    alpha: float | None = 0.7
    stack: int = 1
    past: int = 0
    window: int = 3
    strategy: str | None = None
    ends_at_goal: bool = True
    env_goals: bool = False
    recompute: bool = False
    residual: bool = False
    to_go: bool = False
    clip: str | None = None
    masks: bool = False
    demo_share: float = 0.0
    piece: int | None = None
    compress: str | None = None  # None: the frames are too small to be kept apart from their rows
    disk: bool = False
    sequences: tuple | None = None  # length, burn-in and stride; a step's tag stands for its state

    @property
    def history(self):
        return max(self.stack - 1, self.past) + (self.sequences[1] if self.sequences else 0)

    @property
    def reach(self):
        return max(self.n_step - 1 + (self.sequences[0] if self.sequences else 1), self.window) - 1

    def hindsight(self):
        if self.strategy is None:
            return None
        return Hindsight(
            goal_reward,
            self.strategy,
            compute_terminated=reached if self.ends_at_goal else None,
            mix=GoalMix(0.2, 0.3, 0.5) if self.env_goals else None,
            sample_goals=env_goals,
            recompute=self.recompute,
            residual=self.residual,
        )

    def build(self, kind, seed, disk=None):
        goal = spaces.Box(-np.inf, np.inf, (2,))
        shape = (32, 32) if self.compress else (1, 2)
        frames = spaces.Box(0, 255, (self.stack, *shape) if self.stack > 1 else shape, np.uint8)
        return kind(
            spaces.Dict(frames=frames, achieved_goal=goal, desired_goal=goal),
            spaces.Discrete(5, start=1),
            self.capacity,
            shards=self.shards,
            priority=None if self.alpha is None else Prioritized(self.alpha, eps=0),
            hindsight=self.hindsight(),
            n_step=self.n_step,
            gamma=self.gamma,
            seed=seed,
            frame_stack=self.stack,
            info={"cost": np.float32},
            extra={"tag": ((2,), np.int16)},
            masks=Masks(3) if self.masks else None,
            derived=Derived(self.to_go, self.past, steps=True, one_hot=True),
            reward_clip=self.clip and RewardClip(-1.25, 0.5, self.clip),
            window=self.window,
            sequences=self.sequences and SequenceSpec(*self.sequences, "tag"),
            demo_share=self.demo_share,
            compress=self.compress or "auto",
            disk=disk,
        )


@dataclass
class Story:
    """One whole episode."""

    id: int
    frames: np.ndarray
    achieved: np.ndarray
    desired: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    cost: np.ndarray
    tag: np.ndarray
    terminated: bool

    @classmethod
    def random(cls, number, steps, rng, images=False):
        goal = np.array([3, -1], np.float32)
        achieved = np.stack([rng.integers(0, 3, steps + 1), 1000 * number + np.arange(steps + 1)], 1).astype("f4")
        end = rng.choice(["goal", "fall", "time"])
        if end == "goal":
            achieved[-1, 0] = goal[0]
        frames = film(steps + 1, rng) if images else rng.integers(0, 256, (steps + 1, 1, 2), np.uint8)
        action, tag = rng.integers(1, 6, steps), rng.integers(-99, 99, (steps, 2), np.int16)
        reward, cost = (rng.integers(-8, 8, steps) / 4).astype("f4"), (rng.integers(0, 3, steps) / 4).astype("f4")
        return cls(number, frames, achieved, goal, action, reward, cost, tag, end != "time")

    def __len__(self):
        return len(self.action)

    def obs(self, t, stack, goal=None):
        frames = [self.frames[max(i, 0)] for i in range(t - stack + 1, t + 1)]
        return {
            "frames": np.array(frames) if stack > 1 else frames[0],
            "achieved_goal": self.achieved[t],
            "desired_goal": self.desired if goal is None else goal,
        }

    def episode(self, stack, first=0, stop=None, **piece):
        stop = len(self) if stop is None else stop
        rows = [self.obs(t, stack) for t in range(first, stop + 1)]
        return Episode(
            obs={key: np.array([row[key] for row in rows]) for key in rows[0]},
            action=self.action[first:stop],
            reward=self.reward[first:stop],
            terminated=self.terminated and stop == len(self),
            info={"cost": self.cost[first:stop]},
            extra={"tag": self.tag[first:stop]},
            id=self.id,
            start=first,
            continues=stop < len(self),
            **piece,
        )


@dataclass
class Row:
    episode: int
    step: int
    owned: bool
    priority: float
    segment: int


@dataclass
class Twin:
    options: Options
    stories: dict = field(default_factory=dict)
    turn: int = 0
    segments: int = 0

    def __post_init__(self):
        self.stores = [[] for _ in range(self.options.shards + 1)]  # the last holds demonstrations

    def add(self, story, episode, priorities, demo):
        options = self.options
        self.stories[story.id] = story
        if priorities is None:
            top = max((store[i].priority for store in self.stores for i in self.drawable(store)), default=0)
            priorities = [top or 1.0] * len(episode)
        self.segments += 1
        owned = range(episode.before, len(episode) - episode.after)
        rows = [Row(story.id, episode.start + i, i in owned, p, self.segments) for i, p in enumerate([*priorities, 0])]
        if demo:
            self.stores[-1] += rows
            return
        share = options.capacity // options.shards + (self.turn < options.capacity % options.shards)
        self.stores[self.turn] = (self.stores[self.turn] + rows)[-share:]
        self.turn = (self.turn + 1) % options.shards

    def drawable(self, store):
        return [i for i, row in enumerate(store) if row.owned and i >= min(row.step, self.options.history)]

    def steps(self):
        return {(store[i].episode, store[i].step): store[i] for store in self.stores for i in self.drawable(store)}

    def run_of(self, episode, step, length):
        """The rows of a window, which may reach into a piece's context."""
        for store in self.stores:
            for i in self.drawable(store):
                if (store[i].episode, store[i].step) == (episode, step):
                    return store[i : i + length]
        raise AssertionError(f"Step {step} of episode {episode} is not held.")

    def weights(self, length, uniform):
        """For the shards together and for the demonstrations: each start's weight. A length of None is all."""
        trained, _, stride = self.options.sequences if length == "sequence" else (None,) * 3
        groups = []
        for stores in (self.stores[:-1], self.stores[-1:]):
            groups.append({})
            for store in stores:
                for i in self.drawable(store):
                    row, total = store[i], len(self.stories[store[i].episode])
                    if (
                        row.step % stride
                        if trained
                        else (row.step > 0)
                        if length is None
                        else row.step + length > total
                    ):
                        continue
                    count = min(trained, total - row.step) if trained else length or total
                    values = [other.priority for other in store[i : i + count]]
                    p = 0.9 * max(values) + 0.1 * np.mean(values)
                    plain = uniform or self.options.alpha is None
                    groups[-1][row.episode, row.step] = 1.0 if plain else p**self.options.alpha * (p > 0)
        return groups

    def allowed_goal(self, episode, step, goal):
        story, (source, at) = self.stories[episode], divmod(int(goal[1]), 1000)
        if goal[1] == ENV_GOAL:
            return self.options.env_goals
        if not np.array_equal(self.stories[source].achieved[at], goal):
            return False
        store = next(s for s in self.stores if any(row.episode == episode for row in s))
        held = any((row.episode, row.step) == (source, at) for row in store)
        return held and {
            "future": source == episode and step < at <= len(story),
            "final": source == episode and at == len(story),
            "episode": source == episode and at >= 1,
            "random": at >= 1,
        }.get(self.options.strategy)

    def walk(self, episode, step, goal, limit):
        """(reward, terminated) of each step from `step` on, under a new goal or with None the old."""
        story, options, path = self.stories[episode], self.options, []
        for t in range(step, min(step + limit, len(story))):
            reward, end, there = story.reward[t], story.terminated and t == len(story) - 1, story.achieved[t + 1]
            if goal is not None or (options.strategy and options.recompute):
                reward = goal_reward(there, story.desired if goal is None else goal, {"cost": story.cost[t]})
            if goal is not None and options.residual:
                reward += story.reward[t] - goal_reward(there, story.desired, {"cost": story.cost[t]})
            if goal is not None and options.ends_at_goal:
                end = there[0] == goal[0] or (end and there[0] != story.desired[0])
            path.append((float(reward), bool(end)))
            if end:
                break
        return path

    def total(self, path):
        clip = (lambda r: min(max(r, -1.25), 0.5)) if self.options.clip == "step" else float
        return sum(self.options.gamma**i * clip(reward) for i, (reward, _) in enumerate(path))

    def per_step(self, episode, t, goal):
        story, options = self.stories[episode], self.options
        extra = {"tag": story.tag[t], "one_hot": np.eye(5)[story.action[t] - 1]}
        if options.past:
            extra["past_actions"] = [story.action[i] if i >= 0 else 0 for i in range(t - options.past, t)]
        if options.to_go:
            extra["return_to_go"] = self.total(self.walk(episode, t, goal, 10**6))
        return {"action": story.action[t], "info": {"cost": story.cost[t]}, "extra": extra}

    def transition(self, episode, step, goal):
        story, options = self.stories[episode], self.options
        path = self.walk(episode, step, goal, options.n_step)
        m, ended, reward = len(path), path[-1][1], self.total(path)
        row = self.per_step(episode, step, goal) | {
            "obs": story.obs(step, options.stack, goal),
            "next_obs": story.obs(step + m, options.stack, goal),
            "reward": min(max(reward, -1.25), 0.5) if options.clip == "sum" else reward,
            "discount": 0 if ended else options.gamma**m,
            "terminated": ended,
            "truncated": not ended and step + m == len(story),
        }
        row["extra"]["steps"] = m
        if options.to_go:
            rest = self.walk(episode, step, goal, 10**6)
            row["extra"]["final_discount"] = 0 if rest[-1][1] else options.gamma ** len(rest)
            row["final_obs"] = story.obs(step + len(rest), options.stack, goal)
        return row

    def with_burn_in(self, episode, step, goal):
        (length, most, _), more = self.options.sequences, self.options.n_step - 1
        first, total = max(step - most, 0), most + length + more
        row = self.sequence(episode, first, goal, total, False, step - first + length + more)
        state = row["extra"].pop("tag")[0]
        trained = [live and step <= first + i < step + length for i, live in enumerate(row["mask"])]
        return row | {"burn_in": step - first, "trained": trained, "state": state * (goal is None)}

    def sequence(self, episode, step, goal, length, ends_only, limit=None):
        story, options = self.stories[episode], self.options
        path = self.walk(episode, step, goal, limit or length)
        steps = [
            self.per_step(episode, step + i, goal)
            | {
                "reward": min(max(reward, -1.25), 0.5) if options.clip else reward,
                "terminated": end,
                "truncated": not end and step + i + 1 == len(story),
                "discount": 0 if end else options.gamma,
                "mask": True,
            }
            for i, (reward, end) in enumerate(path)
        ]
        seen = [story.obs(step + i, options.stack, goal) for i in range(len(path) + 1)]
        row = padded(steps, length) | {"obs": padded(seen, length + 1)}
        if ends_only:
            row |= {"obs": padded([seen[0], seen[-2]], 2), "next_obs": padded([seen[1], seen[-1]], 2)}
        row["extra"]["steps"] = len(path)
        return row


def padded(items, length):
    if isinstance(items[0], dict):
        return {key: padded([item[key] for item in items], length) for key in items[0]}
    return np.array([*items, *[np.zeros_like(items[0])] * (length - len(items))])
