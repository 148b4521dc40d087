"""How far a config lets the workers get ahead of the learner. In a team, each agent counts as an env."""

from distreplay.config.schema import Config

LEAST_SLACK = 100  # updates, by default
SLACK_STEPS = 256  # of each worker past the second, by default
LEAST_FREE_LAG = 4096  # steps, with no rate limit
MOST_LAG = 32_768  # steps; with 4,096 envs, eight of each


def all_envs(config: Config, team_size: int) -> int:
    return config.workers.count * config.workers.envs * team_size


def slack(config: Config, team_size: int) -> float:
    """The updates that the learner may owe: `learner.slack`, or its default."""
    steps = max((config.workers.count - 2) * SLACK_STEPS, 2 * all_envs(config, team_size))
    return config.learner.slack or max(LEAST_SLACK, steps * (config.learner.updates_per_step or 0))


def lag(config: Config, team_size: int) -> int:
    """The steps that all envs together may hold back from the replay."""
    if ratio := config.learner.updates_per_step:
        steps = slack(config, team_size) / ratio
    else:
        steps = max(config.replay.min_size, LEAST_FREE_LAG)
    return int(min(steps, config.replay.capacity / 8, MOST_LAG))
