"""Every built-in agent with the options that change its operations, and a comparison of two ways to update one."""

import dataclasses
import json

import numpy as np
import torch
from gymnasium import spaces

from distreplay.agents.algorithms.sac_settings import PriorSettings, SelfImitationSettings
from distreplay.agents.augment.spec import AugmentSettings
from distreplay.agents.base import SequenceBatch
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.agents.prior.fit import fit_prior
from distreplay.core.schedule import Schedule
from distreplay.core.spaces import Space
from distreplay.learning.compiled.library import Library, joined
from distreplay.learning.rates import ScheduledRates
from tests.support.agents import SETTINGS, Case, image, vector

ROWS = 16
MIXED = spaces.Dict(camera=image(64, 64, 3), cell=spaces.Discrete(4), state=vector(3))
MIXED_VECTORS = spaces.Dict(state=vector(3), truth=vector(4))
FALLING = Schedule(start=1e-3, end=1e-4, steps=20)
OPTIONS = {
    **{name: (name, {}) for name in SETTINGS},
    "guided": ("sac", {"self_imitation": SelfImitationSettings(), "prior": PriorSettings(path="prior")}),
    "clipped": ("sac", {"grad_clip": 0.1, "normalize": True, "target_every": 3, "actor_every": 2}),
    "wide": ("sac", {"hidden": (128, 128)}),
    "cloning": ("td3", {"behaviour_cloning": 2.5}),
    "plain_dqn": ("dqn", {"double": False, "dueling": False, "huber": False}),
    "large_images": ("drq", {"obs": MIXED}),
    "flash_sac": ("xqc", {"torso": "residual", "log_std": "tanh", "joint_actor_batch": True, "weight_decay": 0.1}),
    "residual_encoder": ("btr", {"obs": image(20, 20, 3), "encoder": EncoderSettings(kind="residual", channels=(4,))}),
    "schedules": ("xqc", {"lr": FALLING, "tau": FALLING, "weight_decay": 0.1}),
    "privileged": ("xqc", {"obs": MIXED_VECTORS, "critic_only": ("truth",), "normalize": True}),
    "states": ("sac", {"augment": (AugmentSettings(name="scale"), AugmentSettings(name="noise"))}),
}
CELLS = {
    "lstm": ("r2d2", {"cell_width": 6}),
    "gru": ("recurrent_sac", {"cell": "gru", "cell_width": 6, "normalize": True}),
}


def make_case(label, **more):
    name, options = (OPTIONS | CELLS)[label]
    if "prior" in options:
        actions = np.random.default_rng(0).uniform(-1, 1, (4, 30, 2)).astype(np.float32)
        torch.manual_seed(0)
        more["fitted_prior"] = fit_prior(list(actions), Space.of(vector(2), "action"), updates=2)[0]
    return Case(name, **options | more)


def other_floats(value):
    """The same settings, with every float changed."""
    if isinstance(value, float):
        return value * 0.7
    if isinstance(value, tuple):
        return tuple(map(other_floats, value))
    if not dataclasses.is_dataclass(value) or isinstance(value, Schedule):
        return value
    return dataclasses.replace(value, **{name: other_floats(part) for name, part in vars(value).items()})


def batches(case):
    if case.settings.recurrence:
        return sequences(case), {}
    batch = case.batch(ROWS)
    if case.settings.batch_specs["main"].bootstrap_mask:  # each member has half of the rows
        halves = np.tile(np.arange(ROWS)[:, None] % 2 == 0, case.settings.members)
        batch.extra["mask"] = torch.from_numpy(case.rng.permuted(halves, axis=0)).contiguous()
    if getattr(case.settings, "prior", None):
        batch.extra["past_actions"] = case.draw(case.action, ROWS, 1)["action"]
    return batch, case.further(ROWS)


def sequences(case, steps=5):
    """Sequences of all lengths, whose first step is a burn-in."""
    mask = torch.arange(steps) <= torch.arange(ROWS)[:, None] % steps
    reward, discount = torch.from_numpy(case.rng.random((2, ROWS, steps), np.float32)) * mask
    return SequenceBatch(
        obs=case.draw(case.obs, ROWS, steps + 1),
        action=case.actions(ROWS, steps),
        reward=reward,
        discount=discount,
        mask=mask,
        trained=mask & (torch.arange(steps) > 0),
        memory=torch.from_numpy(case.rng.random((ROWS, case.agent.memory_size), np.float32)),
        weight=torch.from_numpy(case.rng.random(ROWS, np.float32)),
        n_step=2,
    )


def interpret(monkeypatch):
    """Run the parts of each library operation by operation, with no build. Returns the libraries used, by path."""
    from distreplay.learning.compiled.build import replay

    used = {}

    def function_of(_, part):
        return torch.no_grad()(lambda inputs: replay(part, *inputs))

    def load(library, program):
        used[library.path] = library
        return joined(list(map(json.loads, library.programs)), library.programs.index(program), function_of)

    monkeypatch.setattr(Library, "ready", lambda *_: True)
    monkeypatch.setattr(Library, "load", load)
    return used


def assert_same_update(case, other, step):
    """`step` updates the agent of `other` as the eager update does that of `case`, from the same random state."""
    other.agent.load_state(case.agent.state())
    case.agent.metrics.clear()
    for each in (case, other):
        ScheduledRates(each.agent, each.settings, torch.device("cpu")).seek(int(case.agent.updates))
    batch, further = batches(case)
    random = torch.get_rng_state()
    expected, after = case.agent.update(batch, **further), torch.get_rng_state()
    torch.set_rng_state(random)
    found = step(batch, **further)
    assert torch.equal(torch.get_rng_state(), after)
    torch.testing.assert_close(found.td_error, expected.td_error, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(found.metrics, expected.metrics, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(found.priorities, expected.priorities, rtol=1e-4, atol=1e-5)
    ours, theirs = other.agent.state(), case.agent.state()
    for name, value in theirs.items():
        scale = np.abs(value).max(initial=0) if "adam" in name else 0.1  # a weight's step is 3e-4
        np.testing.assert_allclose(ours[name], value, rtol=1e-5, atol=1e-4 * scale + 1e-9, err_msg=name)
