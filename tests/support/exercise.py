"""Random adds, draws, updates and reloads, made on a buffer and on its twin."""

import numpy as np
import pytest

from tests.support.twin import Options, Story, Twin


def assert_row(found, i, expected, where):
    for name, value in expected.items():
        part = found[name] if isinstance(found, dict) else getattr(found, name)
        if isinstance(value, dict):
            assert_row(part, i, value, f"{where} {name}")
        else:
            assert part[i].shape == np.shape(value), f"{where} {name}"
            assert np.allclose(part[i], value, rtol=1e-6, atol=1e-5), f"{where} {name}: {part[i]} != {value}"


class Exercise:
    def __init__(self, options, kind, seed, folder):
        self.options, self.kind, self.folder = options, kind, folder
        self.rng = np.random.default_rng(seed)
        self.disk = folder / "frames" if options.disk else None
        self.replay, self.twin = options.build(kind, seed, self.disk), Twin(options)
        self.known = {}  # key: the twin's row, of all that was ever drawn
        self.masks = {}
        self.stale = self.sequences_checked = self.rows_checked = self.relabelled = 0

    def run(self, operations):
        try:
            self.add()
            moves = [self.add, self.steps, self.windows, self.episodes, self.update, self.reload]
            for _ in range(operations):
                self.rng.choice(moves, p=[0.35, 0.2, 0.15, 0.1, 0.17, 0.03])()
                assert len(self.replay) == len(self.twin.steps())
            self.everything()
        finally:
            self.replay.close()
        return self

    def add(self):
        options, rng = self.options, self.rng
        longest = 12 if options.strategy or options.to_go else 12 + 40 * (rng.random() < 0.15)
        story = Story.random(len(self.twin.stories), int(rng.integers(1, longest)), rng, bool(options.compress))
        demo = bool(options.demo_share) and rng.random() < 0.15
        size, reach = options.piece or len(story), options.reach
        for own in range(0, len(story), size):
            own_stop = min(own + size, len(story))
            first, stop = max(own - options.history, 0), min(own_stop + reach, len(story))
            episode = story.episode(options.stack, first, stop, before=own - first, after=stop - own_stop)
            given = options.alpha is not None and rng.random() < 0.7
            priorities = self.priorities(len(episode)) if given else None
            self.replay.add(episode, priorities, demo=demo)
            self.twin.add(story, episode, priorities, demo)

    def priorities(self, shape):
        return self.rng.lognormal(0, 2, shape) * (self.rng.random(shape) > 0.1)

    def steps(self):
        uniform = self.rng.random() < 0.3
        if batch := self.draw(lambda: self.replay.sample(8, 0.6, uniform=uniform), 1, uniform):
            self.check_steps(batch)

    def check_steps(self, batch):
        for i, (episode, step, goal) in enumerate(self.origins(batch)):
            assert_row(batch, i, self.twin.transition(episode, step, goal), f"{episode}:{step}")
            self.known[batch.key[i]] = self.twin.steps()[episode, step]
            if self.options.masks:
                mask = batch.extra["mask"][i].tolist()
                assert any(mask) and self.masks.setdefault((episode, step), mask) == mask

    def sequences(self):
        uniform = self.rng.random() < 0.3
        if batch := self.draw(lambda: self.replay.sample_sequences(8, 0.6, uniform=uniform), "sequence", uniform):
            for i, (episode, step, goal) in enumerate(self.origins(batch)):
                assert_row(batch, i, self.twin.with_burn_in(episode, step, goal), f"{episode}:{step}")
                assert ((batch.key[i] >= 0) == batch.trained[i]).all() and "tag" not in batch.extra
                keys = batch.key[i][batch.trained[i]]
                self.known.update(zip(keys, self.twin.run_of(episode, step, len(keys)), strict=True))
                self.sequences_checked += 1

    def windows(self):
        if self.options.sequences and self.rng.random() < 0.8:
            return self.sequences()
        uniform, ends_only = self.rng.random(2) < 0.4
        length = int(self.rng.integers(1, self.options.window + 1))
        draw = lambda: self.replay.sample_windows(8, length, 0.6, ends_only=ends_only, uniform=uniform)  # noqa: E731
        if batch := self.draw(draw, length, uniform):
            self.check_sequences(batch, length, ends_only)

    def episodes(self):
        if self.options.piece:
            return
        groups = self.twin.weights(None, False)
        possible = sum(weight > 0 for group in groups for weight in group.values())
        with pytest.raises(ValueError, match=f"only {possible} whole"):
            self.replay.sample_episodes(possible + 1)
        if possible:
            batch = self.replay.sample_episodes(int(self.rng.integers(1, possible + 1)))
            assert len(set(batch.episode)) == len(batch) and not batch.step.any()
            for episode, chance in zip(batch.episode, batch.probability, strict=True):
                group = next(group for group in groups if (episode, 0) in group)
                assert chance == pytest.approx(group[episode, 0] / sum(group.values()))
            self.check_sequences(batch, max(len(self.twin.stories[e]) for e in batch.episode), False)

    def check_sequences(self, batch, length, ends_only):
        for i, (episode, step, goal) in enumerate(self.origins(batch)):
            assert_row(batch, i, self.twin.sequence(episode, step, goal, length, ends_only), f"{episode}:{step}")
            assert (batch.key[i][~batch.mask[i]] == -1).all()
            keys = batch.key[i][batch.mask[i]]
            self.known.update(zip(keys, self.twin.run_of(episode, step, len(keys)), strict=True))

    def draw(self, sample, length, uniform):
        """Also checks each row's probability and weight."""
        own, demos = self.twin.weights(length, uniform)
        masses = [sum(own.values()), sum(demos.values())]
        if not any(masses):
            with pytest.raises(ValueError):
                sample()
            return None
        batch = sample()
        from_demos = round(8 * self.options.demo_share) if all(masses) else 8 * bool(masses[1])
        starts = list(zip(batch.episode, batch.step, strict=True))
        assert sum(start in demos for start in starts) == from_demos
        chance, relative = [], []
        for start in starts:
            group, mass, share = (demos, masses[1], from_demos) if start in demos else (own, masses[0], 8 - from_demos)
            chance.append(group[start] / mass * share / 8)
            relative.append(group[start] / mass * len(group))
        assert min(chance) > 0 and np.allclose(batch.probability, chance)
        weights = np.array(relative) ** -0.6
        assert np.allclose(batch.weight, weights / weights.max(), rtol=1e-5)
        return batch

    def origins(self, batch):
        for i in range(len(batch)):
            episode, step, goal = int(batch.episode[i]), int(batch.step[i]), None
            assert (episode, step) in self.twin.steps()
            if batch.relabelled[i]:
                goal = batch.obs["desired_goal"][i].reshape(-1, 2)[0]
                assert self.twin.allowed_goal(episode, step, goal), (episode, step, goal)
            self.rows_checked, self.relabelled = self.rows_checked + 1, self.relabelled + (goal is not None)
            yield episode, step, goal

    def update(self):
        if self.options.alpha is None or not self.known:
            return
        keys, values = self.rng.choice(list(self.known), 10), self.priorities(10)
        self.replay.update_priorities(keys, values)
        held = {id(row) for store in self.twin.stores for row in store}
        for key, value in zip(keys, values, strict=True):
            if id(self.known[key]) in held:
                self.known[key].priority = value
            else:
                self.stale += 1
        assert self.replay.stats()["stale_updates"] == self.stale

    def reload(self):
        self.replay.save(self.folder)
        loaded = self.kind.load(
            self.folder, hindsight=self.options.hindsight(), shards=self.options.shards, disk=self.disk
        )
        self.replay.close()
        self.replay, self.known = loaded, dict.fromkeys(self.known)  # keys of the earlier incarnation are all stale

    def everything(self):
        keys, held = self.replay.keys(), self.twin.steps()
        batch = self.replay.get(keys)
        starts = list(zip(batch.episode, batch.step, strict=True))
        assert sorted(starts) == sorted(held)
        if self.options.alpha is not None:
            assert self.replay.get_priorities(keys).tolist() == [held[start].priority for start in starts]


NAMED = {
    "plain": Options(n_step=1, alpha=None),
    "priorities": Options(shards=2),
    "stacks with hindsight": Options(shards=2, stack=3, strategy="future"),
    "stacks in pieces": Options(shards=3, stack=3, past=3, piece=4, window=4),
    "final": Options(strategy="final", to_go=True),
    "episode": Options(strategy="episode", ends_at_goal=False, clip="sum"),
    "random": Options(shards=2, strategy="random", recompute=True, clip="step"),
    "residual": Options(shards=2, strategy="future", residual=True, env_goals=True, to_go=True, clip="step"),
    "residual sums": Options(strategy="episode", residual=True, ends_at_goal=False, n_step=5, stack=2, clip="sum"),
    "everything": Options(shards=3, strategy="future", masks=True, demo_share=0.5, env_goals=True, to_go=True, past=2),
}
