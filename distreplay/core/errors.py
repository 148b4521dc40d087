"""The errors that the command line turns into an exit status."""

import traceback


class InputError(ValueError):
    """A config, file or argument that cannot be used. The message names the cause and the way out."""


class CannotCombine(InputError):
    """Two features that each work alone. docs/combinations.md lists every such pair, and a test holds it to that."""


class RunError(RuntimeError):
    """A run failed for a reason that a restart would not mend, such as an error in the env."""


class Diverged(RunError):
    """The learner's losses or weights are no longer finite."""


class DiskFull(RunError):
    """A shard's disk did not take some frames. The shard is as it was, so they can be sent again."""


class SpoolFull(RunError):
    """An outside actor's spool has no room for a step."""


class CorruptError(InputError):
    """A saved file is missing, cut short or altered."""


class Unreadable(InputError):
    """The system failed to read a file. That says nothing of its content, so it must not be treated as damaged."""


class ActorLost(RunError):
    """A process did not answer because it died, or cannot be reached. The call may or may not have run."""


class NodeLost(ActorLost):
    """The process went with its whole node, which is no fault of the run's."""


def explained(error: Exception, who: str) -> InputError | RunError:
    """Return one of these errors as it is, and any other as a `RunError` that holds its traceback."""
    if isinstance(error, InputError | RunError):
        return error
    return RunError(f"{who} failed:\n\n{''.join(traceback.format_exception(error))}")
