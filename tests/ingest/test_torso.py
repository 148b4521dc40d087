"""The default network of a run with ingest."""

import yaml

from distreplay.config.reader import dump, validate
from distreplay.config.schema import Config, load_config
from tests.support.outside_runs import CONFIG


def torso(*overrides, earlier=None):
    return load_config(CONFIG, ["ingest.port=0", *overrides]).resolved(earlier).agent.torso


def test_a_new_run_with_ingest_gets_layer_norm_unless_it_names_a_torso_or_has_weights():
    assert torso() == torso("agent.name=td3", "workers.count=0") == "layer_norm"
    assert torso("agent.torso=mlp") == torso("run.init_from=earlier") == "mlp"
    assert torso("agent.name=xqc") == "batch_norm"
    assert load_config("pendulum_sac").resolved().agent.torso == "mlp"


def test_a_stored_run_keeps_its_network():
    stored = yaml.safe_load(dump(load_config(CONFIG, ["ingest.port=0", "agent.torso=mlp"]).resolved()))
    assert torso(earlier=validate(Config, stored)) == "mlp"
