import pytest

from distreplay.config.schema import load_config
from distreplay.core.errors import InputError

SIZES = (
    "run.env_steps run.max_restarts replay.capacity replay.shards replay.n_step replay.min_size replay.max_staleness "
    "replay.priority.beta_steps checkpoint.keep runtime.resources.shard.cpus runtime.resources.shard.gpus "
    "runtime.resources.shard.memory runtime.resources.shard.custom.disks"
)


@pytest.mark.parametrize("key", SIZES.split())
def test_a_size_beyond_its_limit_is_refused_by_name(key):
    with pytest.raises(InputError, match=rf"{key} must be at most .*, not 1e\+30"):
        load_config("pendulum_sac", [f"{key}={10**30}"])
