"""`distreplay init`: a commented first config for an env, with settings chosen from its spaces and its number."""

from collections.abc import Sequence

import yaml

from distreplay.checks.goals import check_steps
from distreplay.checks.preflight import prepare
from distreplay.checks.trial import open_trial
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.envs.rendering import use_headless_defaults
from distreplay.runtime.starter.look import look_at
from distreplay.runtime.starter.text import REWARD_OPTIONS, config_text
from distreplay.runtime.starter.wishes import read_wishes

TRIAL_STEPS = 1000  # in which a rare penalty outside the reward function has a chance to show


def starter_config(env_id: str, overrides: Sequence[str] = ()) -> str:
    """Return the text of a config that has passed the start-up checks.

    An exclusive env is built only once, and is never moved, so its config passes only the checks of its spaces.
    """
    use_headless_defaults()
    wishes = read_wishes(env_id, overrides)
    look = look_at(wishes.env)
    errors = []
    for reward_option in (None, *REWARD_OPTIONS):
        text = config_text(look, wishes, reward_option)
        config = load_config(yaml.safe_load(text)).resolved()
        if config.env.is_exclusive:
            if look.simulator != "isaaclab":  # whose actions get their bounds only from this config
                config.agent.check(look.stored, look.env.action)
            return text
        try:
            setup = prepare(config)
            if config.replay.hindsight and not reward_option:
                with open_trial(setup.factory) as trial:
                    check_steps(setup.replay, trial, TRIAL_STEPS)
            return text
        except InputError as error:
            errors.append(error)
            if not config.replay.hindsight:
                break
    raise errors[0]
