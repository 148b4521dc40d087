"""An outside actor takes uniform actions only where the config asks, and then no more than it asks."""

import numpy as np
import pytest
import yaml

from distreplay.client.allowance import Allowance, Exploration
from distreplay.config.reader import dump, validate
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError
from distreplay.runtime.ingest.random_actions import RandomActions

ROBOT = {"env": {"id": "Pendulum-v1"}, "agent": {"name": "td3"}, "workers": {"count": 0}, "ingest": {"port": 0}}


def resolved(overrides="", source=ROBOT):
    return load_config(source, overrides.split()).resolved()


def resumed(earlier, overrides="", of_last_release=False):
    stored = yaml.safe_load(dump(earlier))
    if of_last_release:
        del stored["ingest"]["random_steps"], stored["ingest"]["epsilon"]
    return validate(Config, stored, overrides.split()).resolved(validate(Config, stored))


def rates(config, actions=3000, env_steps=0, waiting=0):
    """The chance of each action to be uniform, for an actor whose link is cut after its first request."""
    source = RandomActions(config)
    source.env_steps = env_steps
    exploration = Exploration()
    exploration.renew(Allowance.from_headers(source.allowance("robot", waiting).to_headers()), 0)
    return np.array([exploration.next_rate() for _ in range(actions)])


@pytest.mark.parametrize("options", ["", "workers.count=2", "workers.count=1 agent.name=dqn"])
def test_none_by_default_also_beside_workers_and_after_a_resume(options):
    config = resolved(options)
    assert (config.workers.random_steps, config.workers.epsilon) == (1000, 0.4)
    for one in (config, resumed(config), resumed(resumed(config, of_last_release=True))):
        assert not rates(one).any()


def test_a_preset_does_not_ask_for_the_user_even_once_it_is_written_out():
    config = load_config("cartpole_dqn", ["ingest.port=0"])
    assert not rates(config.resolved()).any()
    assert not rates(resolved(source=yaml.safe_load(dump(config)))).any()


@pytest.mark.parametrize("key", ["workers.random_steps", "ingest.random_steps"])
def test_random_steps_end_at_their_count_without_the_link_and_over_a_resume(key):
    config = resolved(f"{key}=1000")
    assert rates(config).tolist() == [1] * 1000 + [0] * 2000
    assert rates(resumed(config), env_steps=300, waiting=200).sum() == 500
    assert not rates(resumed(config, f"{key}=0")).any()
    assert rates(resumed(resolved(), f"{key}=20")).sum() == 20


def test_the_actors_own_setting_goes_before_the_workers():
    assert not rates(resolved("workers.count=1 workers.random_steps=500 ingest.random_steps=0")).any()


def test_only_one_actor_takes_the_random_steps_and_none_that_cannot_count_them():
    source = RandomActions(resolved("workers.random_steps=100"))
    assert source.allowance("early", 0) == Allowance()  # before the driver has said how far the run is
    source.env_steps = 0
    assert [source.allowance(actor, 0).random_steps for actor in (None, "a", "b", "a")] == [0, 100, 0, 100]


def test_random_steps_that_the_run_counts_late_are_not_taken_twice():
    exploration = Exploration()
    total = 0
    for _ in range(5):
        exploration.renew(Allowance(random_steps=100), exploration.actions)
        total += sum(exploration.next_rate() for _ in range(60))
    assert total == 100 and exploration.last_warm_up == 99


def test_random_steps_shrink_when_the_run_keeps_saying_so():
    exploration = Exploration()
    for offered in (100, 20, 100, 30, 30):
        exploration.renew(Allowance(random_steps=offered), 0)
    assert sum(exploration.next_rate() for _ in range(200)) == 30


@pytest.mark.parametrize("key", ["workers.epsilon", "ingest.epsilon"])
def test_an_epsilon_is_never_passed(key):
    found = rates(resolved(f"agent.name=dqn {key}=0.1"))
    assert found[0] == found.max() == 0.1


def test_a_schedule_goes_on_falling_without_the_link():
    schedule = "workers.epsilon.start=1 workers.epsilon.end=0.01 workers.epsilon.steps=2000"
    found = rates(resolved(f"{schedule} workers.epsilon.shape=exponential"))
    asked = 0.01 ** np.minimum(np.arange(3000) / 2000, 1)
    assert np.all(found <= asked * 1.0001) and np.all(found >= asked * 0.85)


def test_an_agent_that_would_not_explore_is_refused_until_the_config_says_how():
    with pytest.raises(InputError, match=r"dqn explores only by uniform actions.* ingest\.epsilon"):
        resolved("agent.name=dqn")
    assert not rates(resolved("agent.name=dqn ingest.epsilon=0")).any()
    assert not rates(resolved("agent.name=btr")).any()
