import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from distreplay.checkpoint.folder import RunFolder
from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.weights import META_KEY, read_weights
from distreplay.runtime.resuming.old_scores import with_ale_clipping
from tests.support.cli import run_cli
from tests.support.runs import summary

STORED = Path(__file__).parents[1] / "checkpoint/stored/0.3.0/runs/tqc"
CLIP = "[{name: 'gymnasium.wrappers:ClipReward', args: {min_reward: -0.01, max_reward: 0}}]"


def test_a_best_policy_that_was_chosen_on_clipped_rewards_is_scored_again(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("wrappers: []", f"wrappers: {CLIP}"))
    arrays, about = read_weights(run / "best.safetensors")
    about["score"]["eval_return"] = -0.06
    old = safetensors.numpy.save(arrays, {META_KEY: json.dumps(about)})
    (run / "best.safetensors").write_bytes(old)

    resumed = run_cli("resume", run, f"run.env_steps={summary(run)['env_steps'] + 4}")
    assert resumed.returncode == 0 and "where it was -0.06" in resumed.stderr
    best = read_weights(run / "best.safetensors")[1]["score"]["eval_return"]
    assert summary(run)["eval_return"] <= best < -1
    assert old in [path.read_bytes() for path in (run / "aside").rglob("best.safetensors")]


@pytest.mark.parametrize(("overrides", "clips"), [([], True), (["env.kwargs.reward_clipping=false"], False)])
def test_an_old_run_of_ales_vector_env_keeps_its_rewards(overrides, clips):
    config = load_config("cartpole_vector", ["env.id=ALE/Pong-v5", *overrides])
    assert with_ale_clipping(config).env.kwargs == {"reward_clipping": clips}


def test_an_old_run_goes_on_with_its_running_statistics(tmp_path, caplog):
    run = shutil.copytree(STORED, tmp_path / "run")
    path = run / "config.yaml"
    path.write_text(path.read_text().replace("wrappers: []", "wrappers: ['gymnasium.wrappers:NormalizeReward']"))
    assert prepare(load_config(path), RunFolder(run)).env.has_wrappers
    assert "The wrapper NormalizeReward" in caplog.text
