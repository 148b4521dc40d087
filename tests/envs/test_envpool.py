"""EnvPool's odder tasks. `python -m benchmarks.envs` tries one of every family."""

import subprocess
import sys
from ctypes.util import find_library

import numpy as np
import pytest

from distreplay.core.errors import InputError
from distreplay.runtime.starter import starter_config
from tests.support.workers import collected_steps


@pytest.mark.parametrize(
    ("task", "line"),
    [
        ("MetaWorld/Reach-v3", "id: envpool:MetaWorld/Reach-v3"),
        ("Maze-v0", "action_mask: false"),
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


def test_a_task_that_cannot_be_built_is_refused_with_the_cause():
    with pytest.raises(InputError, match=r"EnvPool cannot build VizdoomCustom-v1: .*cfg"):
        starter_config("envpool:VizdoomCustom-v1")


def test_mujocos_number_for_no_bound_is_no_bound():
    with pytest.raises(InputError, match=r"to 1e\+10. Set env.action_bounds"):
        starter_config("envpool:LqrLqr21-v1")


@pytest.mark.skipif(not find_library("EGL_mesa"), reason="no EGL")
def test_a_mujoco_task_renders_in_a_process_that_has_loaded_no_graphics():
    script = """
from distreplay.envs.simulators.envpool import Pool
pool = Pool("InvertedPendulum-v5", 1, "rgb_array")
pool.reset(seed=0)
assert pool.render().std() > 1
print("drawn")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "drawn\n"
