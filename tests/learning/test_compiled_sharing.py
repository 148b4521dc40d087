"""What one build serves: every value of an agent's floats, and all of its phases."""

import dataclasses
import json
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from distreplay.learning.compiled.build import replay
from distreplay.learning.compiled.parts import split
from distreplay.learning.compiled.update import WARM_UP, CompiledUpdate
from tests.learning.test_compiled import assert_same_weights_after, own
from tests.support.agents import SETTINGS
from tests.support.updates import assert_same_update, batches, interpret, make_case, other_floats

OPTIONAL = {"grad_clip": 0.5, "weight_decay": 0.1, "target_entropy": -1.5, "actor_lr": 1e-3, "temperature_lr": 1e-3}


def run(label, updates, **settings):
    case, other = make_case(label, **settings), make_case(label, **settings)
    step = CompiledUpdate(other.agent, wait=True)
    for _ in range(WARM_UP + updates):
        assert_same_update(case, other, step)
    assert step.fallback_reason is None and step.in_use


@pytest.mark.parametrize("label", [*SETTINGS, "guided", "cloning", "states"])
def test_other_floats_use_the_same_library_and_are_followed(label, monkeypatch):
    used = interpret(monkeypatch)
    settings = make_case(label).settings
    optional = {name: value for name, value in OPTIONAL.items() if hasattr(settings, name)}
    first = dataclasses.replace(settings, **optional)
    for each in first, other_floats(first):
        run(label, 1, **{name: part for name, part in vars(each).items() if name != "name"})
    assert len(used) == 1


def test_the_floats_of_an_own_agent_and_its_optimiser_are_inputs(monkeypatch):
    used = interpret(monkeypatch)

    def habit(number, agent, loss):
        x = torch.linspace(-1, 1, 9)
        lists = [x.clone(), x.clone()]
        torch._foreach_mul_(lists, number)
        torch._foreach_add_(lists, [x, x], alpha=number)
        terms = [
            *lists,
            (number - x) / number,
            x.clamp(-number, number) + x.clamp(0, number) + x.clamp(max=number) + x.clamp_min(number),
            x.sub(x * x, alpha=number).addcdiv(x, x + 2, value=number).addcmul_(x, x, value=-number),
            x.lerp(x * x, number) * (x > number) + x.clone().fill_(number),
            (x.double() * number).float() + torch.tensor([number] * 9),
        ]
        return loss * torch.stack(terms).square().mean()

    for number in 0.3, 0.8:
        make = partial(torch.optim.AdamW, lr=number / 100, betas=(number, number), eps=number / 1000)
        case, other = (own(partial(habit, number), make) for _ in range(2))
        step = assert_same_weights_after(7, case, other)
        assert step.fallback_reason is None and step.in_use
    (library,) = used.values()
    program = json.loads(*library.programs)
    layouts = [program["tensors"][number]["layout"] for number in program["inputs"]]
    inputs = [torch.empty(shape, dtype=getattr(torch, dtype["torch"])) for shape, _, dtype in layouts]
    graph = make_fx(partial(replay, program), tracing_mode="fake")(*inputs)
    assert "_local_scalar_dense" not in graph.code  # the compiler would have to read a value


@pytest.mark.parametrize("label", ["td3", "xqc", "clipped", "dqn"])
def test_all_phases_are_in_one_library_that_holds_their_common_start_once(label, monkeypatch):
    used = interpret(monkeypatch)
    run(label, 6, target_every=3)
    (library,) = used.values()
    wholes = [json.loads(program) for program in library.programs]
    parts = split(wholes)
    assert len(wholes) > 1 and len({route[0] for route in parts.routes}) == 1
    steps = [name for name, *_ in parts.programs[0]["operations"] if "adam" in name]
    assert len(steps) == 1  # the critic's


def test_the_library_is_the_same_from_whichever_phase_a_run_starts(monkeypatch):
    used = interpret(monkeypatch)
    for start in range(6, 12):
        case = make_case("clipped")
        case.agent.load_state(case.agent.state())
        case.agent.updates.fill_(start)
        CompiledUpdate(case.agent, wait=True)(batches(case)[0])
        assert int(case.agent.updates) == start + 1
    assert len(used) == 1
