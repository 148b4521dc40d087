"""Naming the env, and the step of its episode, in the error for whatever it raised or returned."""

import traceback

from distreplay.core.errors import InputError, RunError
from distreplay.core.values import BadValue
from distreplay.envs.checked import bad_value_behind


def env_error(name: str, when: str, step: int | None, error: BaseException) -> Exception:
    """Return the error to raise when an env fails at a `step` of an episode, which may be unknown."""
    if isinstance(error, BadValue):
        return _bad_value(name, when, step, error)
    if isinstance(error, InputError):
        return error
    at = f", at step {step} of an episode" if step else ""
    bad = bad_value_behind(error)
    cause = f" a wrapper was given a bad value: {bad}" if bad else ""
    return RunError(f"{name} failed {when}{at}:{cause}\n\n{''.join(traceback.format_exception(error))}")


def _bad_value(name: str, when: str, step: int | None, error: BadValue) -> RunError:
    at = when
    if step:
        at = f"at step {step} of an episode"
    elif step == 0:
        at = f"{when}, at step 0 of an episode"
    if error.summary:
        return RunError(f"{name} returned {error.summary} {at}.")
    return RunError(f"{name} returned a bad value {at}: {error}")
