"""The interface between an agent and the loops: the `Agent` base class, its batches, and an update's result."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distreplay.agents.attached_state import attached, load_object, load_optimizer, object_tensors, optimizer_tensors
from distreplay.agents.learner_group import SINGLE_LEARNER, LearnerGroup
from distreplay.agents.networks.precision import MixedPrecision
from distreplay.agents.optimizers import Adam, TargetNetworks, average_gradients
from distreplay.core.errors import InputError

# Observations by leaf path (see `distreplay.core.spaces`), each (B, *leaf.shape) in the dtype it was stored in.
Obs = dict[str, Tensor]

# The names in `Agent.state()` that are not in `Agent.weights()` start with this.
LEARNER = "learner."
OPTIMIZERS = f"{LEARNER}optim."
OBJECTS = f"{LEARNER}object."
ENCODERS = "inputs.", "encoder."  # how the names of their weights start


@dataclass
class Transitions:
    """A batch on the agent's device. The target is `reward + discount * V(next_obs)`."""

    obs: Obs
    action: Tensor  # (B, *action), as the env takes it; that of a Dict or a Tuple is joined into (B, width)
    reward: Tensor  # (B,) float32
    next_obs: Obs
    discount: Tensor  # (B,) float32
    weight: Tensor  # (B,) float32 importance weights
    extra: dict[str, Tensor] = field(default_factory=dict)
    final_obs: Obs | None = None  # the episode's last observation, where the return-to-go is asked for
    info: dict[str, Tensor] = field(default_factory=dict)  # the entries of `replay.info`, each (B, ...)

    def needed(self, name: str, user: str) -> Tensor:
        """Return the extra field `name`, or raise InputError saying that `user` needs it."""
        if name not in self.extra:
            raise InputError(
                f"{user} needs the extra field {name!r}, and the batch has {', '.join(self.extra) or 'none'}. "
                "Draw it with the batch."
            )
        return self.extra[name]


@dataclass
class Windows:
    """B windows of k consecutive steps on the agent's device. Steps after a relabelled goal's success are zeros."""

    obs: Obs  # (B, k+1, *obs)
    action: Tensor  # (B, k, *action)
    reward: Tensor  # (B, k), as are the next two
    discount: Tensor  # γ, or 0 at a termination
    mask: Tensor  # bool: the steps that are no padding
    weight: Tensor  # (B,)
    info: dict[str, Tensor] = field(default_factory=dict)  # the entries of `replay.info`, each (B, k, ...)


@dataclass
class SequenceBatch:
    """B sequences of up to T steps on a recurrent agent's device, padded with zeros at their ends."""

    obs: Obs  # (B, T+1, *obs)
    action: Tensor  # (B, T, *action)
    reward: Tensor  # (B, T), as are the next three
    discount: Tensor  # γ, or 0 at a termination
    mask: Tensor  # bool: the steps that are no padding
    trained: Tensor  # bool: those of them to learn from, which leaves out the burn-in
    memory: Tensor  # (B, memory_size) from before the first observation; zeros where none applies
    weight: Tensor  # (B,)
    n_step: int = 1
    info: dict[str, Tensor] = field(default_factory=dict)  # the entries of `replay.info`, each (B, T, ...)

    def returns(self, next_values: Tensor) -> Tensor:
        """The n-step target (B, T) of each trained step, from the values (B, T) of the observations after the steps."""
        target = self.reward + self.discount * next_values
        for _ in range(min(self.n_step, self.mask.shape[1]) - 1):
            later = target[:, 1:].where(self.mask[:, 1:], next_values[:, :-1])
            target = self.reward + self.discount * torch.cat([later, next_values[:, -1:]], 1)
        return target


AnyBatch = Transitions | Windows | SequenceBatch


@dataclass
class Update:
    """The result of one update. Its tensors are detached and stay on the device, so that nothing waits for it."""

    td_error: Tensor  # (B,) |δ| of the main batch, or (B, T) of sequences
    metrics: dict[str, Tensor]  # scalars, by their TensorBoard name
    # By name, the new priorities of each further batch that has its own: (B,), or (B, k) of windows.
    priorities: dict[str, Tensor] = field(default_factory=dict)


class Agent(nn.Module):
    """An algorithm. The learner calls `update`, workers `act` and `td_error`, the evaluator `act`."""

    learner_only: ClassVar[tuple[str, ...]] = ()  # submodules that only `update` reads
    critic_parts: ClassVar[tuple[str, ...]] = ()  # submodules and parameters that only `td_error` and `update` read
    unsaved: ClassVar[tuple[str, ...]] = ()  # name prefixes of weights that another file holds
    # Set it in an agent of your own to have `update` compiled on a CPU and captured on a GPU. It promises that updates
    # with equal `phase` and `shapes` run the same torch operations, and change nothing but tensors, in place.
    traceable: ClassVar[bool] = False
    memory_size = 0  # the floats that `act_recurrent` carries from step to step

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: dict[str, Adam] = {}
        self.updates = torch.zeros((), dtype=torch.int64)  # made so far; not a buffer, so it stays on the CPU
        self.metrics: dict[str, Tensor] = {}
        self.team = SINGLE_LEARNER  # its learner group, under the name that the manual reserves

    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        """Actions (N, *action) as the env takes them: deterministic, or with the agent's own noise.

        `past_actions` is (N, h, *action), oldest first, for agents whose settings ask for it.
        """
        raise NotImplementedError

    def act_recurrent(self, obs: Obs, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """What an agent with a state has in place of `act`: the actions, and the memory (N, memory_size) after `obs`.

        At an episode's start, the memory is zeros. It may hold anything: a recurrent network's state, or a plan.
        """
        raise NotImplementedError

    def remember_action(self, memory: Tensor, action: Tensor) -> Tensor:
        """Return that memory with the actions that were taken, which exploration may have changed."""
        return memory

    def td_error(self, batch: Transitions) -> Tensor:
        """Compute |δ| (B,) without learning. Workers use it as the first priorities of new steps."""
        raise NotImplementedError

    @property
    def gives_first_priorities(self) -> bool:
        """Whether the agent implements `td_error`. If not, new steps get the current maximum priority."""
        return type(self).td_error is not Agent.td_error

    def update(self, batch: Transitions) -> Update:
        """Take one gradient step. Any further batches that the settings declare come by keyword."""
        raise NotImplementedError

    def preview(self, batch: Transitions) -> np.ndarray | None:
        """Up to 16 augmented frames of the batch, (N, H, W, 3) uint8; None where there are no images."""
        return None

    def phase(self) -> Hashable:
        """A key for what the next update will do. Updates with equal keys run the same operations and share a graph."""
        return None

    def period(self) -> int:
        """The number of updates after which the phases repeat, where they follow from `updates` alone.

        All of them are then recorded at the start, by updates that are taken back, and are compiled together.
        """
        return 1

    def shapes(self, batch: Transitions) -> Hashable:
        """If tensor shapes depend on the data (SUNRISE drops rows), return a key for them. Each is compiled apart."""
        return None

    def use_precision(self, dtype: torch.dtype) -> None:
        """Have the built-in networks compute their inner layers in `dtype`. Weights stay float32."""
        for part in self.modules():
            if isinstance(part, MixedPrecision):
                part.precision = dtype

    def join(self, learner_group: LearnerGroup) -> None:
        """Average gradients and running statistics over this group of learners in every later update."""
        self.team = learner_group
        parts: tuple[Any, ...] = (*self.modules(), *self.optimizers.values())
        for part in parts:
            if isinstance(getattr(part, "learner_group", None), LearnerGroup):
                part.learner_group = learner_group
        for optimizer in self.torch_optimizers().values():
            average_gradients(optimizer, learner_group)

    def unregistered_parameters(self) -> list[Tensor]:
        """The tensors that an optimiser trains but that are no parameter or buffer, and so would not be saved."""
        held = set(map(id, (*self.parameters(), *self.buffers())))
        groups = (group for optimizer in self.torch_optimizers().values() for group in optimizer.param_groups)
        return [param for group in groups for param in group["params"] if id(param) not in held]

    def torch_optimizers(self) -> dict[str, Optimizer]:
        """The `torch.optim` optimisers among the attributes and their lists and dicts, by their prefix in `state()`."""
        return {f"{OPTIMIZERS}{name}.": part for name, part in attached(self) if isinstance(part, Optimizer)}

    def _stateful_objects(self) -> dict[str, Any]:
        """The other objects there that have a `state_dict`, such as schedulers, by their prefix in `state()`."""
        return {f"{OBJECTS}{name}/": part for name, part in attached(self) if not isinstance(part, Optimizer)}

    def weights(self, without: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Copy the parameters and buffers that `act` and `td_error` read, but for those named in `without`."""
        return _copies(self._weights(), without)

    def is_critic(self, name: str) -> bool:
        """Whether the weight of that name is one that `act` does not read."""
        return name.partition(".")[0] in self.critic_parts

    def load_weights(
        self, weights: Mapping[str, np.ndarray], critics: bool = True, without: Collection[str] = ()
    ) -> None:
        """Load the weights in a result of `weights()` or `state()`.

        With `critics=False`, skip `critic_parts`. Those named in `without` must be there, but are not copied.
        """
        tensors = {name: x for name, x in self._weights().items() if critics or not self.is_critic(name)}
        names = (name for name in weights if not name.startswith(LEARNER) and (critics or not self.is_critic(name)))
        _fill(tensors, {name: weights[name] for name in names if name not in self._repeated}, without)

    def start_from(self, weights: Mapping[str, np.ndarray]) -> None:
        """Load some of the `weights()`, and make the target networks copies of the result."""
        self.load_weights(self.weights() | dict(weights))
        tensors = self._saved()
        for name, target in tensors.items():
            if name.startswith("target_") and (online := tensors.get(name.removeprefix("target_"))) is not None:
                target.copy_(online)
        for part in vars(self).values():
            if isinstance(part, TargetNetworks):
                part.move(1.0)

    def state(self, without: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Copy all that `update` reads: `weights()`, the counters, and the state of optimisers and other objects."""
        tensors = self._state()
        for start, optimizer in self.torch_optimizers().items():
            tensors |= {start + name: x for name, x in optimizer_tensors(optimizer).items()}
        for start, part in self._stateful_objects().items():
            tensors |= {start + name: x for name, x in object_tensors(part).items()}
        return _copies(tensors, without)

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Load a result of `state()`. Learning rates start as the settings say, and keep any decay so far."""
        optimizers = self.torch_optimizers()
        own = {name: x for name, x in state.items() if not name.startswith((*optimizers, OBJECTS))}
        _fill(self._state(), {name: x for name, x in own.items() if name.removeprefix(LEARNER) not in self._repeated})
        for start, optimizer in optimizers.items():
            load_optimizer(optimizer, _under(start, state))
        for start, part in self._stateful_objects().items():
            load_object(part, _under(start, state), start.removeprefix(OBJECTS).rstrip("./"))

    @cached_property
    def _repeated(self) -> frozenset[str]:
        """The further names of an encoder's frozen parameters, as in its target network. They are saved only once."""
        first = dict(self.named_parameters())
        frozen = {id(x) for name, x in first.items() if not x.requires_grad and name.startswith(ENCODERS)}
        every = self.named_parameters(remove_duplicate=False)
        return frozenset(name for name, x in every if id(x) in frozen and name not in first)

    def _saved(self) -> dict[str, Tensor]:
        tensors = self.state_dict().items()
        return {name: x for name, x in tensors if not name.startswith(self.unsaved) and name not in self._repeated}

    def _weights(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._saved().items() if name.partition(".")[0] not in self.learner_only}

    def _state(self) -> dict[str, Tensor]:
        weights = self._weights()
        rest = {name: x for name, x in self._saved().items() if name not in weights}
        rest["updates"] = self.updates
        for owner, optimizer in self.optimizers.items():
            if isinstance(optimizer, Adam):
                rest |= {f"adam.{owner}.{name}": x for name, x in optimizer.tensors().items()}
        return weights | {LEARNER + name: x for name, x in rest.items()}


def _under(start: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def _copies(tensors: Mapping[str, Tensor], without: Collection[str]) -> dict[str, np.ndarray]:
    return {name: x.cpu().numpy().copy(order="C") for name, x in tensors.items() if name not in without}


def _fill(tensors: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray], without: Collection[str] = ()) -> None:
    """Copy arrays into the tensors of the same names. If a name or shape differs, raise InputError and copy none."""
    way_out = "Use the agent settings and the env that they were saved with."
    if tensors.keys() != arrays.keys():
        raise InputError(
            f"The saved weights do not fit this agent. Only the agent has: {_only_in(tensors, arrays)}. "
            f"Only the saved weights have: {_only_in(arrays, tensors)}. {way_out}"
        )
    for name, x in tensors.items():
        if x.shape != arrays[name].shape:
            raise InputError(
                f"The saved weights do not fit this agent: {name} was saved with shape {arrays[name].shape}, "
                f"and the agent's has {tuple(x.shape)}. {way_out}"
            )
    for name, x in tensors.items():
        if name not in without:
            # Torch will not wrap a read-only array, as those that come through Ray are.
            x.copy_(torch.from_numpy(np.require(arrays[name], requirements=("C", "W"))))


def _only_in(names: Mapping[str, object], others: Mapping[str, object], most: int = 4) -> str:
    only = [name for name in names if name not in others]
    more = f" and {len(only) - most} more" if len(only) > most else ""
    return (", ".join(only[:most]) or "nothing") + more
