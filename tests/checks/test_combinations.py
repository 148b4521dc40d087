"""The manual's table of what cannot be combined has a row for each such refusal in the code, and no other."""

import ast
import inspect
from pathlib import Path

import pytest

import distreplay
from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import CannotCombine, InputError
from distreplay.rewards.model import write_model
from tests.support.envs.colours import MEAN, MODEL, NO_CAMERA, PLAIN, VECTOR
from tests.support.runs import settings

PACKAGE = Path(distreplay.__file__).parent
CONFIG = {"env": {"id": "CartPole-v1"}, "agent": {"name": "sac"}}
OUTSIDE = "workers.count=0 ingest.port=0"
SPACES = "env.id='' env.spaces={obs: {shape: [2]}, action: {n: 2}}"
TEAM = "env.id=tests.rewards.test_sources:Painters"
REWARD = f"reward.path=MODEL reward.encoder={MEAN}"
SUBGOAL = f"{REWARD} reward.kind=subgoal"
RAMP = "{start: 0.02, end: 0.01}"
CLIP = "replay.reward_clip={low: -1, high: 1, on: sum} replay.n_step=3"

# By the first two cells of its row.
CASES = {
    "`env.atari` | `env.pixels`": "env.atari=true env.pixels=true",
    "`env.atari` | `env.action_repeat`": "env.atari=true env.action_repeat=2",
    "`env.atari` | a vector env": "env.atari=true env.vector=true",
    "`env.pixels` | same-step autoreset": f"{VECTOR}=SameStep env.pixels=true",
    "`env.pixels` | a vector env that only outside actors move": f"{VECTOR}=Disabled env.pixels=true {OUTSIDE}",
    "`env.pixels`, `env.atari` | a team": f"{TEAM} env.pixels=true",
    "`env.max_episode_steps` | a vector env that resets itself and lacks that argument": (
        "env.vector=true env.id=tests.support.envs.vector:Counter env.max_episode_steps=5"
    ),
    "`env.max_episode_steps` above the task's own | EnvPool's Jumanji and highway tasks": (
        "env.id=envpool:Cleaner-v0 env.max_episode_steps=101"
    ),
    "EnvPool | a game of several players": "env.id=envpool:TicTacToe-v1",
    "a wrapper of a plain env | a vector env": "env.vector=true env.wrappers=[gymnasium.wrappers:ClipAction]",
    "a team | turn-based (AEC) play": "env.id=tests.support.envs.strict:relay_in_turns",
    "a team | agents whose spaces differ": "env.id=tests.support.envs.strict:Relay env.kwargs.odd=true",
    "`env.schedule` | an env that is fixed once it is built": "env.id=envpool:CartPole-v1 env.schedule.gravity=1",
    "`env.schedule`, `eval.env` | outside actors alone": f"{OUTSIDE} env.schedule.gravity=1",
    "a ramp in `env.schedule` | an offline run": f"workers.count=0 demos.path=x env.schedule.gravity={RAMP}",
    "a ramp in `env.schedule` | a goal function that it changes": (
        f"env.id=tests.support.envs.levels:Target replay.hindsight={{}} env.schedule.radius={RAMP}"
    ),
    "a ramp | `eval.env.schedule`": f"eval.env.schedule.gravity={RAMP}",
    "`workers.stagger: true` | an env with no known time limit, or one that resets itself": (
        "env.vector=true workers.stagger=true"
    ),
    "`env.exclusive` | several workers or evaluators": "env.exclusive=true eval.workers=2",
    "`env.exclusive` | `workers.envs` above 1, on a plain env or a team": "env.exclusive=true workers.envs=2",
    "`env.exclusive` | outside actors alone": f"env.exclusive=true {OUTSIDE}",
    "`env.exclusive` | `eval.env` beyond its `schedule`": "env.exclusive=true eval.env.max_episode_steps=9",
    "`env.exclusive` | the env's own goal functions": "env.exclusive=true replay.hindsight={}",
    "`env.exclusive` | a learned `reward` with no `reward.image`": f"env.exclusive=true {REWARD}",
    "`env.spaces` | workers": SPACES,
    "`env.spaces` | `env` settings that build or wrap an env": f"{SPACES} {OUTSIDE} env.frame_stack=2",
    "`replay.hindsight` | `env.spaces` and no `replay.hindsight.compute_reward`": (
        f"{SPACES} {OUTSIDE} replay.hindsight={{}}"
    ),
    "`replay.hindsight.mix.env` | `env.spaces`, or an env with no `sample_goals`": (
        "env.id=distreplay/BlindWalk-v0 replay.hindsight.mix={rollout: 0.5, env: 0.5, achieved: 0}"
    ),
    "a learned `reward` | `replay.hindsight`": f"{REWARD} replay.hindsight={{}}",
    "a learned `reward` | steps with no rendered frames and no image in the observation": (
        f"{REWARD} {VECTOR}=SameStep {NO_CAMERA}"
    ),
    "a learned `reward` | outside actors, if `replay.storage` drops its image": (
        f"{REWARD} {PLAIN} {OUTSIDE} replay.storage.camera=drop"
    ),
    "`reward.kind: subgoal` | outside actors": f"{SUBGOAL} {PLAIN} {OUTSIDE}",
    "`reward.kind: subgoal` | `reward.actors`": f"{SUBGOAL} reward.actors=1",
    "`reward.kind: subgoal` | a team": f"{SUBGOAL} {TEAM}",
    "`reward.kind: subgoal` | a Tuple observation, or one with the key `subgoal`": (
        f"{SUBGOAL} {PLAIN} env.kwargs.cameras=[subgoal]"
    ),
    "`reward.kind: subgoal` | a `reward.image` that only critics see": (
        f"{SUBGOAL} {PLAIN} reward.image=camera agent.critic_only=[camera]"
    ),
    "`reward.device: cuda` | no `reward.actors`": f"{REWARD} reward.device=cuda",
    "action masks that depend on the goal | `replay.hindsight`": (
        "env.id=tests.support.envs.strict:Corridor env.kwargs.hints=true replay.hindsight={}"
    ),
    "action masks from a method | same-step autoreset, but in a `SyncVectorEnv`": (
        "env.id=tests.support.envs.strict:asked_vector env.vector=true env.kwargs.mode=SameStep "
        "env.wrappers=[tests.support.envs.strict:VectorMasker]"
    ),
    "action masks | a mask that is dropped or internal": (
        "env.id=Taxi-v4 env.action_mask=action_mask replay.storage.action_mask=drop"
    ),
    "`agent.critic_only` | `dqn`, `btr`, `r2d2`": "agent.name=dqn agent.critic_only=[obs]",
    "`agent.prior` | offline training": "agent.prior.path=none workers.count=0 demos.path=none",
    "`agent.prior`, `agent.self_imitation` | an action that is not one Box": "agent.self_imitation={}",
    "`replay.reward_clip.on: sum` | `xqc` with no `agent.reward_scale`": f"agent.name=xqc {CLIP}",
    "`replay.reward_clip.on: sum` | a recurrent agent with `replay.n_step` above 1": f"agent.name=r2d2 {CLIP}",
    "`ingest` | `replay.journal: false`": f"{OUTSIDE} replay.journal=false",
    "several learners | `runtime.mode: serial`": "learner.count=2 runtime.mode=serial",
    "`workers.on_learner` | `workers.count: 0`": f"{OUTSIDE} workers.on_learner=true",
    "`workers.device: cuda` | only workers beside a learner on a CPU": (
        "workers.on_learner=true workers.device=cuda learner.device=cpu"
    ),
    "`workers.device: cuda:N` | Ray": "workers.device=cuda:1",
}


def places_in_the_code():
    """The file and line of each `CannotCombine(...)`."""
    return sorted(
        (str(file), node.lineno)
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == CannotCombine.__name__
    )


def test_each_row_has_a_case_and_a_reason():
    page = (PACKAGE.parent / "docs/combinations.md").read_text()
    rows = [line.strip("| ").rpartition(" | ") for line in page.splitlines() if line.startswith("| ")][1:]
    assert [pair for pair, _, _ in rows] == list(CASES) and all(reason.endswith(".") for _, _, reason in rows)


def test_each_case_is_refused_at_its_own_place_and_no_place_is_left(tmp_path, monkeypatch):
    write_model(tmp_path / "reward", MODEL)
    reached = []

    def note_the_place(error, message):
        caller = inspect.currentframe().f_back
        reached.append((caller.f_code.co_filename, caller.f_lineno))
        InputError.__init__(error, message)

    monkeypatch.setattr(CannotCombine, "__init__", note_the_place)
    places = {}
    for pair, overrides in CASES.items():
        reached.clear()
        with pytest.raises(InputError) as refusal:
            words = settings(tmp_path / "run", overrides.replace("MODEL", str(tmp_path / "reward")))
            prepare(load_config(CONFIG, words).resolved())
        assert reached, f"{pair}: {refusal.value}"
        places[pair] = reached[-1]
    assert sorted(places.values()) == places_in_the_code()
