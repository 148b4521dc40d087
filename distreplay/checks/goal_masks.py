"""Looking for action masks that depend on the goal, which a relabelled step would keep though they no longer hold."""

from typing import NamedTuple

import numpy as np

from distreplay.core.action_masks import WAY_OUT
from distreplay.replay.options import Hindsight
from distreplay.replay.storage.layout import Field, Layout
from distreplay.replay.storage.relabel import mask_fields

AUDITED_STEPS = 50_000
ENOUGH_EPISODES = 10
ENOUGH_EXPECTED = 30  # differences that some other cause would have made under equal goals, where none is seen


class Visit(NamedTuple):
    episode: int
    goal: int
    action_mask: int


class GoalMaskAudit:
    """Compares the masks of equal states in different episodes.

    They depend on the goal if they differ between goals, and never under one goal. One that differs there has a cause
    which the observation lacks, and then nothing can be told.
    """

    def __init__(self, layout: Layout, options: Hindsight) -> None:
        self._masks = mask_fields(layout, options)
        self._goals = [layout.fields[f"obs/{key}"] for key in options.goal_keys]
        others = {field.name for field in (*self._masks, *self._goals)}
        self._state = [field for field in layout.group("obs") if field.name not in others]
        self._left = AUDITED_STEPS if self._masks else 0
        self._last_by_state: dict[int, Visit] = {}
        self._last_by_state_and_goal: dict[tuple[int, int], Visit] = {}
        self._same_goal = 0  # comparisons, which all agreed
        self._agreeing_episodes: set[int] = set()
        self._other_goal = 0
        self._differences = 0

    def disagreement(self, rows: np.ndarray) -> str | None:
        """Say that the masks depend on the goal, once these packed rows and those before them show it."""
        if self._left <= 0:
            return None
        steps = rows[rows["ahead"] > 0][: self._left]
        self._left -= len(steps)
        visits = map(Visit, steps["episode"].tolist(), _hashes(steps, self._goals), _hashes(steps, self._masks))
        for state, visit in zip(_hashes(steps, self._state), visits, strict=True):
            if not self._agrees_under_its_goal(state, visit):
                self._left = 0
                return None
            self._compare_across_goals(state, visit)
        expected = self._same_goal * self._differences / max(self._other_goal, 1)
        if min(expected, self._differences) < ENOUGH_EXPECTED or len(self._agreeing_episodes) < ENOUGH_EPISODES:
            return None
        return (
            f"has action masks that depend on the goal: in {self._differences} of {self._other_goal} visits to a state "
            "under another goal, its mask was another. A relabelled step would keep the old goal's. Make the masks "
            f"hold for any goal, or set replay.hindsight=null. {WAY_OUT}"
        )

    def _agrees_under_its_goal(self, state: int, visit: Visit) -> bool:
        last = self._last_by_state_and_goal.get((state, visit.goal), visit)
        self._last_by_state_and_goal[state, visit.goal] = visit
        if last.episode != visit.episode:
            self._same_goal += 1
            self._agreeing_episodes.add(visit.episode)
        return last.action_mask == visit.action_mask

    def _compare_across_goals(self, state: int, visit: Visit) -> None:
        last = self._last_by_state.get(state, visit)
        self._last_by_state[state] = visit
        if last.goal != visit.goal:
            self._other_goal += 1
            self._differences += last.action_mask != visit.action_mask


def _hashes(rows: np.ndarray, fields: list[Field]) -> list[int]:
    columns = [rows[field.name] for field in fields]
    return [hash(tuple(column[row].tobytes() for column in columns)) for row in range(len(rows))]
