"""EnvPool's odder tasks. `python -m benchmarks.envs` tries one of every family."""

import numpy as np
import pytest

from distreplay.core.errors import InputError
from distreplay.runtime.starter import starter_config
from tests.support.workers import collected_steps


@pytest.mark.parametrize(
    ("task", "line"),
    [
        ("MetaWorld/Reach-v3", "id: envpool:MetaWorld/Reach-v3"),
        ("Play2048-v1", "action_mask: legal_action_mask"),
    ],
)
def test_init_writes_what_a_task_needs(task, line):
    assert line in starter_config(f"envpool:{task}")


def test_a_task_that_ignores_the_step_limit_is_cut_off_and_follows_its_masks():
    batch, outcomes = collected_steps("env.id=envpool:Cleaner-v0 env.max_episode_steps=5 workers.envs=3", 60)
    assert outcomes["length"].tolist() == [5] * 12
    assert (batch.obs["step_count"] == batch.step).all() and (batch.next_obs["step_count"] == batch.step + 1).all()
    assert (batch.truncated == (batch.step == 4)).all() and not batch.terminated.any()
    assert np.take_along_axis(batch.obs["action_mask"], batch.action[..., None], 2).all()


def test_envs_that_are_cut_off_at_different_steps_keep_their_rows():
    options = "env.id=envpool:Snake-v1 env.action_mask=false env.max_episode_steps=9 workers.envs=6"
    batch, outcomes = collected_steps(options, 300)
    assert outcomes["length"].max() == 9 > outcomes["length"].min()
    assert (batch.truncated | batch.terminated)[batch.step == 8].all()
    assert (batch.obs["step_count"] == batch.step).all() and (batch.next_obs["step_count"] == batch.step + 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("TicTacToe-v1", "several players"),
        ("Cleaner-v0 env.max_episode_steps=101", "always ends after 100"),
        ("VizdoomCustom-v1", "EnvPool cannot build VizdoomCustom-v1: .*cfg"),
    ],
)
def test_a_task_that_cannot_work_is_refused_with_the_cause(options, message):
    with pytest.raises(InputError, match=message):
        collected_steps(f"env.id=envpool:{options}", 1)
