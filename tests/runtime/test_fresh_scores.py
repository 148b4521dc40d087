"""A stop is confirmed, and the best policy tested, on episodes that chose nothing."""

import json

import numpy as np
import pytest

import distreplay
from benchmarks import coin
from distreplay.config.schema import load_config
from distreplay.runtime import launch
from distreplay.runtime.driver import coordinator
from distreplay.runtime.driver.fresh_scores import clears
from tests.support.cli import run_cli
from tests.support.envs.coin import LooseCoin, toss
from tests.support.outside_runs import CONFIG
from tests.support.runs import command, events, files, scores, summary

LUCKY = 9  # a seed whose evaluations win nine tosses of ten
SCRIPTED = "run.stop_metric=return", "eval.episodes=2", "eval.envs=1", "eval.confirm_episodes=2"


def train(folder, *overrides, evaluations=3, **options):
    return distreplay.train(toss(evaluations), f"run.dir={folder}", *overrides, **options)


def evaluate(folder, *words):
    return json.loads(run_cli("eval", folder, *words).stdout)


def signal_at(folder, seed, name):
    """Settings with which the evaluator's one env sends a signal at that seed, once."""
    (folder / "trigger").touch()
    kwargs = {"heads": 1, "trigger": str(folder / "trigger"), "after": seed, "signal_name": name}
    return f"env.kwargs={json.dumps(kwargs | {'seeds': str(folder / 'seeds'), 'pause': 0.002})}", "eval.envs=1"


@pytest.fixture(scope="module")
def lucky(tmp_path_factory):
    """A run of the coin toss whose evaluations all give 90%, as they have the same seeds."""
    folder = tmp_path_factory.mktemp("lucky")
    train(folder, f"run.seed={LUCKY}", evaluations=70)
    return folder


def test_a_lucky_coin_is_not_solved_and_its_test_says_a_half(lucky):
    assert [float(row["eval_success"]) for row in scores(lucky)] == [0.9] * 70
    done = summary(lucky)
    assert (done["status"], done["test_episodes"], done["test_note"]) == ("finished", 100, None)
    for metric in ("success", "return"):
        low, high = done[f"test_{metric}_interval"]
        assert 0.25 < low < 0.5 < high < 0.75
        assert events(lucky).Scalars(f"test/{metric}")[-1].value == pytest.approx(done[f"test_{metric}"])


def test_a_coin_with_new_luck_in_each_evaluation_is_not_solved(monkeypatch):
    monkeypatch.setattr(LooseCoin, "generator", np.random.default_rng(1))
    found = coin.measure(runs=3, heads=0.5)
    assert (found["an evaluation reached 80%"], found["solved"]) == (3, 0)
    assert found["`test_success_interval` holds the rate"] >= 2


def test_eval_plays_fresh_episodes_unless_asked_to_repeat(lucky):
    assert evaluate(lucky, "--repeat")["eval_success"] == 0.9
    first = evaluate(lucky)
    assert first["episodes"] == 100 and first["successes"] != evaluate(lucky)["successes"]
    assert first == evaluate(lucky, "--seed", first["seed"])
    with_the_runs_seed = evaluate(lucky, "--seed", LUCKY, "--episodes", 400)
    low, high = with_the_runs_seed["eval_success_interval"]
    assert 0.4 < low < 0.5 < high < 0.6 and sum(with_the_runs_seed["successes"][:10]) < 9
    assert run_cli("eval", lucky, "--repeat", "--seed", 1).returncode == 2


def test_a_resume_gives_a_refuted_run_no_further_chance(lucky):
    before = files(lucky)
    assert "is finished. Raise run.env_steps" in run_cli("resume", lucky).stdout
    assert files(lucky) == before


@pytest.mark.parametrize(
    ("rate", "least", "most"), [(0.5, 0, 0), (0.7, 0, 0.01), (0.75, 0, 0.07), (0.9, 0.99, 1), (1, 1, 1)]
)
def test_the_share_of_runs_that_stop_within_70_confirmations_of_80_percent(rate, least, most):
    tosses = [[1.0] * won + [0.0] * (100 - won) for won in range(101)]
    fewest = [next(won for won in range(80, 101) if clears(tosses[won], 0.8, attempt)) for attempt in range(1, 71)]
    won = np.random.default_rng(0).binomial(100, rate, (5000, 70))
    assert least <= (won >= fewest).any(1).mean() <= most


def test_the_confirmed_policy_is_the_best_and_its_test_is_not_its_confirmation(tmp_path, capsys):
    """The pairs are a lucky evaluation, its refutation, an evaluation, its confirmation and the test."""
    done = train(tmp_path, *SCRIPTED, "run.stop_at=5", "env.kwargs.pays=[9,9, 0,0, 5,5, 7,7, 3,5]", evaluations=9)
    assert (done["status"], done["eval_at"], done["test_at"], done["test_return"]) == ("solved", 8, 8, 4)
    assert done["test_return_interval"] == pytest.approx([4 - 12.706, 4 + 12.706], abs=0.01)
    assert "On 2 fresh episodes, the best policy has return 4.0 (" in capsys.readouterr().out.splitlines()[-1]
    for _ in "ab":
        assert distreplay.load_policy(tmp_path).env_steps == 8
        assert launch.resume(tmp_path) == 0 and summary(tmp_path) | {"run_dir": done["run_dir"]} == done


def test_the_test_is_played_by_the_best_policy_and_not_the_last(tmp_path):
    """The env pays by the actions, and luck makes the first policy the best."""
    words = (
        "env.id=tests.support.envs.coin:BeginnersLuck",
        "agent.name=sac",
        "agent.lr=0.3",
        "run.stop_at=null",
        *SCRIPTED,
    )
    done = train(tmp_path, *words, evaluations=7)
    assert done["test_at"] == 4
    assert done["test_return"] == evaluate(tmp_path)["returns"][-1] != done["eval_return"]


def test_an_env_that_always_pays_the_goal_is_solved_on_seeds_that_are_all_new(tmp_path):
    seeds = tmp_path / "seeds"
    words = "run.stop_metric=return", "run.stop_at=0.25", "env.kwargs.pays=[0.25]", f"env.kwargs.seeds={seeds}"
    done = train(tmp_path / "run", *words)
    assert (done["status"], done["eval_at"], done["test_return_interval"]) == ("solved", 4, [0.25, 0.25])
    played = seeds.read_text().split()
    assert len(set(played[-210:])) == 210 and not set(played[-200:]) & set(played[:-200])


@pytest.mark.parametrize("seed", [20, 130], ids=["confirmation", "test"])
def test_a_signal_leaves_no_figure_and_a_resume_finishes_on_new_seeds(seed, tmp_path):
    run = tmp_path / "run"
    done = train(run, *signal_at(tmp_path, seed, "SIGTERM"))
    assert (done["status"], done["test_success"]) == ("stopped", None)
    assert done["test_note"].endswith(f"distreplay eval {run}")
    before = set((tmp_path / "seeds").read_text().split()[-10:])
    (tmp_path / "seeds").unlink()
    assert launch.resume(run) == 0
    done = summary(run)
    assert (done["status"], done["env_steps"], done["test_success"], len(scores(run))) == ("solved", 4, 1, 1)
    assert not before & set((tmp_path / "seeds").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [20, 130], ids=["confirmation", "test"])
def test_a_driver_that_is_killed_is_resumed_on_new_seeds(seed, tmp_path):
    (tmp_path / "coin.yaml").write_text(json.dumps(toss(3)))
    words = "train", tmp_path / "coin.yaml", f"run.dir={tmp_path / 'run'}", *signal_at(tmp_path, seed, "SIGKILL")
    assert command(*words).returncode == -9
    before = set((tmp_path / "seeds").read_text().split()[-10:])
    (tmp_path / "seeds").unlink()
    assert launch.resume(tmp_path / "run") == 0
    assert (summary(tmp_path / "run")["status"], summary(tmp_path / "run")["test_episodes"]) == ("solved", 100)
    assert not before & set((tmp_path / "seeds").read_text().split())


def test_a_new_best_policy_does_not_keep_the_test_of_the_old(tmp_path):
    run = tmp_path / "run"
    words = *signal_at(tmp_path, 35, "SIGTERM"), "run.stop_at=null", "eval.confirm_episodes=2"
    assert train(run, *words, evaluations=1)["test_at"] == 4
    assert launch.resume(run, ["run.env_steps=100"]) == 75
    assert distreplay.load_policy(run).env_steps > 4 and summary(run)["test_return"] is None


def test_a_finished_run_is_confirmed_for_a_new_goal_and_tested_again_on_more_episodes(tmp_path):
    train(tmp_path, "env.kwargs.heads=1", "run.stop_at=null", "eval.confirm_episodes=5")
    rows = scores(tmp_path)
    assert launch.resume(tmp_path, ["run.stop_at=1", "eval.confirm_episodes=20"]) == 0
    done = summary(tmp_path)
    assert (done["status"], done["test_episodes"], done["env_steps"], scores(tmp_path)) == ("solved", 20, 12, rows)


def test_the_time_limit_leaves_a_little_time_for_the_test(tmp_path, monkeypatch):
    def run_out_of_time(event):
        if event["event"] == "eval":
            patch.setattr(coordinator.Coordinator, "_hurried", lambda _: True)

    for name, grace, episodes in (("ample", 1000, 100), ("none", -1000, None)):
        monkeypatch.setattr(coordinator, "TEST_GRACE_SECONDS", (grace, grace))
        with monkeypatch.context() as patch:
            done = train(tmp_path / name, "run.stop_at=null", "run.max_seconds=1000", callbacks=[run_out_of_time])
        assert (done["status"], done["env_steps"], done["test_episodes"]) == ("stopped", 4, episodes)


def test_an_offline_run_is_confirmed_and_tested(tmp_path):
    train(tmp_path / "data", "env.kwargs.heads=1", "run.stop_at=null", "eval.confirm_episodes=0")
    assert summary(tmp_path / "data")["test_return"] is None
    done = train(tmp_path / "run", "env.kwargs.heads=1", "workers.count=0", f"demos.path={tmp_path / 'data'}")
    assert (done["status"], done["env_steps"], done["test_at"], done["test_success"]) == ("solved", 0, 4, 1)


@pytest.mark.parametrize(
    ("config", "episodes", "expected"),
    [
        (toss(), 1, 30),
        (toss(), 5, 50),
        (toss(), 50, 100),
        (toss(), 500, 500),
        (CONFIG | {"ingest": {"port": 0}}, 10, 30),
    ],
)
def test_the_default_count(config, episodes, expected):
    assert load_config(config, [f"eval.episodes={episodes}"]).confirm_episodes == expected


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize(("evaluators", "seed"), [(1, 15), (1, 135), (2, 25)])
def test_on_ray_the_episodes_of_an_evaluator_that_dies_are_played_again(evaluators, seed, tmp_path):
    words = "runtime.mode=ray", f"eval.workers={evaluators}", *signal_at(tmp_path, seed, "SIGKILL")
    done = train(tmp_path / "run", *words, evaluations=8)
    assert (done["status"], done["restarts_by_role"], done["test_episodes"]) == ("solved", {"evaluator": 1}, 100)
    assert done["eval_at"] == done["test_at"] == distreplay.load_policy(tmp_path / "run").env_steps
