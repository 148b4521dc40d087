"""Warnings of settings that have no effect."""

import pytest

from distreplay.checks.no_effect import marks_of
from distreplay.checks.preflight import prepare
from distreplay.config.fields import child_types, is_section, settings_of
from distreplay.config.presets import PRESETS
from distreplay.config.schema import Config, load_config
from distreplay.core.applies import Unless
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.runs import train

OFFLINE, SERIAL = "pendulum_sac workers.count=0 demos.path=unread", "pendulum_sac runtime.mode=serial"
LONE, OWN_ENCODER = "cartpole_dqn workers.envs=1", "agent.encoder.name=tests.support.own_parts:Encoder"
BTR = "cartpole_dqn agent.name=btr"


def warnings_of(caplog, line):
    caplog.clear()
    preset, *overrides = line.split()
    prepare(load_config(preset, overrides).resolved())
    return [record.getMessage() for record in caplog.records if record.name.endswith("no_effect")]


@pytest.mark.parametrize(
    ("setting", "idle", "used"),
    [
        ("agent.encoder.latent=9", "pendulum_sac", "pixels_drq"),
        ("agent.encoder.channels=[4,4]", f"pixels_drq {OWN_ENCODER}", "pixels_drq"),
        ("agent.encoder.channels.0=4", f"pixels_drq {OWN_ENCODER}", "pixels_drq"),
        ("agent.image_layout=channels_last", "pendulum_sac", "pixels_drq"),
        ("agent.normalize=true", "pixels_drq", "pendulum_sac"),
        ("agent.loss_views=3", "pixels_drq agent.augment=[]", "pixels_drq"),
        ("agent.target_entropy=-3", "pendulum_sac agent.temperature_lr=0", "pendulum_sac"),
        ("agent.ucb=2", "pendulum_sunrise agent.members=1", "pendulum_sunrise"),
        ("agent.encoder.strides=[1,1]", "pixels_drq agent.encoder.kind=residual", "pixels_drq"),
        ("agent.torso=layer_norm", f"{BTR} agent.hidden=[8]", f"{BTR} agent.hidden=[8,8,8]"),
        ("agent.torso=layer_norm", f"{BTR} agent.hidden=[8,8]", f"{BTR} agent.hidden=[8,8,8]"),
        ("agent.joint_actor_batch=true", "pendulum_sac agent.name=xqc agent.torso=mlp", "pendulum_sac agent.name=xqc"),
        ("workers.epsilon_start=0.5", f"{LONE} workers.epsilon.start=1 workers.epsilon.end=0", LONE),
        ("workers.epsilon_final=0.2", "cartpole_dqn", LONE),
        ("workers.epsilon_steps=7", "pendulum_sac workers.envs=1", LONE),
        ("workers.epsilon=0.1", f"{LONE} workers.epsilon_start=1 workers.epsilon_final=0.2", LONE),
        ("workers.first_priorities=false", "pendulum_sac", "cartpole_dqn"),
        ("workers.piece_steps=9", "bitflip_her", "cartpole_dqn"),
        ("workers.envs=3", OFFLINE, "pendulum_sac"),
        ("learner.updates_per_step=2", OFFLINE, "pendulum_sac"),
        ("learner.slack=9", "pendulum_sac learner.updates_per_step=null", "pendulum_sac"),
        ("learner.cuda_graph=false", "pendulum_sac learner.device=cpu", "pendulum_sac learner.device=cuda"),
        ("learner.precision=bfloat16", "pendulum_sac agent.hidden=[8]", "pendulum_sac"),
        ("replay.priority.beta_steps=9", "cartpole_dqn replay.priority.beta=1", "cartpole_dqn"),
        ("replay.hindsight.strategy=final", "bitflip_her replay.hindsight.fraction=0", "bitflip_her"),
        ("replay.reward_clip.on=sum", "pendulum_sac replay.n_step=1", "pendulum_sac"),
        ("eval.video_every=2", "pendulum_sac", "pixels_drq"),
        ("runtime.resources.worker.cpus=2", SERIAL, "pendulum_sac"),
        ("replay.max_staleness=0", SERIAL, "pendulum_sac"),
    ],
)
def test_a_setting_is_warned_of_only_where_it_does_nothing(setting, idle, used, caplog):
    (warning,) = warnings_of(caplog, f"{idle} {setting}")
    assert warning.startswith(f"{setting.partition('=')[0].removesuffix('.0')} has no effect, as ")
    assert not warnings_of(caplog, f"{used} {setting}")


def test_a_warning_names_its_cause_once_for_all_its_settings(caplog):
    assert warnings_of(caplog, "pendulum_sunrise agent.members=1 agent.ucb=2 agent.mask_rate=0.9") == [
        "agent.mask_rate, agent.ucb have no effect, as agent.members is 1."
    ]
    assert warnings_of(caplog, "pendulum_sac run.init_except=[actor]") == [
        "run.init_except has no effect, as run.init_from is not set."
    ]


def sections_in(section):
    yield section
    for name in settings_of(section):
        for inner in filter(is_section, child_types([section], name)):
            yield from sections_in(inner)


def has_setting(section, key):
    name, _, rest = key.partition(".")
    if not is_section(section) or name not in settings_of(section):
        return False
    return not rest or any(has_setting(inner, rest) for inner in child_types([section], name))


def test_each_mark_names_a_setting():
    settings = [(kind, name) for kind in sections_in(Config) for name in settings_of(kind)]
    keys = {(kind, mark.key) for kind, name in settings for mark in marks_of(kind, name) if isinstance(mark, Unless)}
    assert len(keys) > 20
    assert [key for kind, key in keys if not has_setting(kind, key) and not has_setting(Config, key)] == []


@pytest.mark.parametrize("preset", sorted(path.name for path in PRESETS.glob("p[ei]*.yaml")))
def test_a_presets_values_have_their_effect_when_they_are_copied(preset, tmp_path, caplog):
    (tmp_path / "mine.yaml").write_text((PRESETS / preset).read_text())
    assert not warnings_of(caplog, str(tmp_path / "mine.yaml"))


def test_a_resume_warns_only_of_what_it_changes(tmp_path, caplog):
    train(tmp_path, "agent.encoder.latent=9 workers.epsilon=0.3 replay.priority.beta=1")
    assert "agent.encoder.latent has no effect" in caplog.text
    caplog.clear()
    assert launch.resume(tmp_path, ["run.env_steps=310"]) == 0 and "no effect" not in caplog.text
    resumed = run_cli("resume", tmp_path, "run.env_steps=320", "run.max_restarts=1", "eval.workers=2")
    assert "run.max_restarts, eval.workers have no effect, as runtime.mode is serial" in resumed.stderr
    assert resumed.stderr.count("no effect") == 1
