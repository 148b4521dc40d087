import pytest

from distreplay.config.schema import load_config


@pytest.mark.parametrize(
    "override",
    [
        "agent.name=TD3",
        "agent.image_layout=Channels_Last",
        "run.stop_metric=SUCCESS",
        "env.success=Any",
        "learner.device=CPU",
        "learner.device=CUDA:1",
        "learner.precision=BFloat16",
        "runtime.mode=Serial",
        "runtime.address=AUTO",
        "replay.storage.obs=Float16",
        "replay.priority.normalize=BUFFER",
        "replay.hindsight.strategy=Final",
        "replay.reward_clip.on=SUM",
        "agent.augment=[{name: Shift, args: {fill: ZEROS}}]",
    ],
)
def test_a_choice_is_read_in_any_case(override):
    base = {"env": {"id": "Pendulum-v1"}, "agent": {"name": "sac"}}
    assert load_config(base, [override]) == load_config(base, [override.lower()])


def test_names_and_paths_keep_their_case():
    augment = "agent.augment=[{name: RandomAffine}, {name: 'mine:Shift', args: {fill: ZEROS}}]"
    config = load_config("pendulum_sac", [augment, "runtime.address=Head:6379", "env.kwargs.mode=AUTO", "run.dir=SAC"])
    assert [entry.name for entry in config.agent.augment] == ["RandomAffine", "mine:Shift"]
    assert config.agent.augment[1].args == {"fill": "ZEROS"} and config.env.kwargs == {"mode": "AUTO"}
    assert (config.runtime.address, config.run.dir) == ("Head:6379", "SAC")
