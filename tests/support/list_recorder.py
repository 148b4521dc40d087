"""The recorder's naive twin: it keeps one env's steps in lists, and cuts them one by one."""

import numpy as np

from distreplay import Episode


class ListRecorder:
    def __init__(self, plan, new_id, piece_steps):
        self.spec = plan.spec
        self.new_id = new_id
        self.piece_steps = plan.piece_steps(piece_steps)
        self.obs = []

    def begin(self, obs):
        self.obs = [{key: np.array(value) for key, value in obs.items()}]
        self.steps = []
        self.id = self.new_id()
        self.done = 0  # steps that earlier pieces have as their own

    def step(self, action, obs, reward, terminated, ended, info):
        self.obs.append({key: np.array(value) for key, value in obs.items()})
        self.steps.append((action, reward, info))
        if ended:
            return self.end(terminated)
        if self.piece_steps and len(self.steps) == self.done + self.piece_steps + self.spec.lookahead:
            piece = self.piece(terminated=False, after=self.spec.lookahead, continues=True)
            self.done += self.piece_steps
            return piece
        return None

    def end(self, terminated=False):
        episode = self.piece(terminated=terminated) if self.obs and len(self.steps) > self.done else None
        self.obs = []
        return episode

    def piece(self, **ending):
        start = max(self.done - self.spec.history, 0)
        action, reward, info = zip(*self.steps[start:], strict=True)
        return Episode(
            obs={key: np.array([obs[key] for obs in self.obs[start:]]) for key in self.obs[0]},
            action=np.array(action),
            reward=np.array(reward),
            info={key: np.array([entries[key] for entries in info]) for key in info[0]},
            id=self.id,
            start=start,
            before=self.done - start,
            **ending,
        )
