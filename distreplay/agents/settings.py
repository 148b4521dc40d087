"""The settings that algorithms share, and the checks that they fit an env's spaces. Loads no torch."""

import keyword
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self, get_args

from distreplay.agents.augment.spec import BUILT_IN, AugmentSettings, Step, plan
from distreplay.agents.batch_specs import BatchSettings, BatchSpec, OfSequences, OfSteps, SequenceSettings
from distreplay.agents.critic_only import check_keys
from distreplay.agents.networks.settings import (
    MAX_COPIES,
    ActivationName,
    EncoderSettings,
    MLPShape,
    TorsoName,
    check_torso,
)
from distreplay.agents.preprocessing.images import IMAGE_RULE, Image, ImageLayout, find_images
from distreplay.agents.towers import DEFAULT_KEY, plan_towers
from distreplay.core.actions import ActionParts, seen
from distreplay.core.applies import Needs
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import is_import_path
from distreplay.core.schedule import Schedule, check_rate
from distreplay.core.spaces import Space
from distreplay.core.validation import number, one_of, suggestion, whole
from distreplay.replay.spec import MAIN

NO_ACTION_BOUND = 1e10  # what MuJoCo gives as the bound of an actuator that has none


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """The settings that every agent has."""

    default_epsilon: ClassVar[float] = 0.0  # the default of workers.epsilon, the highest random-action rate
    action_kind: ClassVar[str] = "box"  # what the algorithm needs: one box, only discrete parts, or any
    has_actor: ClassVar[bool] = False  # False: its Q function is its policy

    name: str  # the algorithm
    lr: float | Schedule = 3e-4  # Adam's learning rate
    weight_decay: float = 0.0  # AdamW's: each step first shrinks a network's parameters by lr times this
    adam_eps: float = 1e-8  # added to the root of Adam's second moment
    torso: TorsoName = "mlp"  # the kind of each network's hidden layers; left out with ingest: layer_norm
    activation: ActivationName = "relu"  # of those layers
    # The widths of each network's hidden layers: at most 1,024 of up to 2^24. An agent has at most 10^10 parameters.
    hidden: tuple[int, ...] = (256, 256)
    tau: float | Schedule = 0.005  # how far a target network moves toward its own; 1 copies it
    target_every: int = 1  # updates between those moves
    grad_clip: float | None = None  # the largest norm of each loss's gradient
    normalize: Annotated[bool, Needs.VECTORS] = False  # scale Box vectors by their running mean and deviation
    # keys of the observation that only critics see; None: privileged_state and critic, if it has them
    critic_only: tuple[str, ...] | None = None
    images: tuple[str, ...] | None = None  # the leaves that get an encoder; None: all images and grids
    # where an image's channels are; auto: as its shape suggests
    image_layout: Annotated[ImageLayout, Needs.CHANNELS] = "auto"
    encoder: EncoderSettings = field(default_factory=EncoderSettings)  # used only where there are images
    encoders: dict[str, EncoderSettings] = field(default_factory=dict)  # by key, for images that get one of their own
    augment: tuple[AugmentSettings, ...] = ()  # run in order on each training batch

    def __post_init__(self) -> None:
        check_rate("lr", self.lr, above=0)
        number("weight_decay", self.weight_decay, least=0)
        number("adam_eps", self.adam_eps, above=0)
        one_of("torso", self.torso, *get_args(TorsoName))
        one_of("activation", self.activation, *get_args(ActivationName))
        check_torso("hidden", self.hidden, self.torso)
        check_rate("tau", self.tau, above=0, most=1)
        whole("target_every", self.target_every)
        number("grad_clip", self.grad_clip, above=0, optional=True)
        one_of("image_layout", self.image_layout, "auto", "channels_first", "channels_last")
        if self.encoders and self.encoder.name:
            raise InputError(
                f"encoders are for single cameras, but agent.encoder.name, {self.encoder.name}, takes the whole "
                "observation. Remove it, and name a module under agent.encoders for each camera that needs one."
            )

    @property
    def pretrained(self) -> list[EncoderSettings]:
        return [one for one in (self.encoder, *self.encoders.values()) if one.is_pretrained]

    @property
    def architectures(self) -> dict[str, dict[str, Any]]:
        """Those of the pretrained encoders that a run has filled in, by model."""
        return {one.model: one.architecture for one in self.pretrained if one.architecture}

    def with_architectures(self, known: Mapping[str, dict[str, Any]]) -> Self:
        """These settings, in which each pretrained encoder has its model's architecture if that is `known`."""

        def filled(one: EncoderSettings) -> EncoderSettings:
            return replace(one, architecture=known[one.model]) if one.is_pretrained and one.model in known else one

        encoders = {path: filled(one) for path, one in self.encoders.items()}
        return replace(self, encoder=filled(self.encoder), encoders=encoders)

    @property
    def batch_specs(self) -> dict[str, BatchSpec]:
        """The batches that `update` needs, by name. It gets `MAIN` as its first argument, and the others by keyword."""
        return {MAIN: OfSteps()}

    @property
    def recurrence(self) -> SequenceSettings | None:
        """The sequences that a recurrent agent learns from, and None for any other agent."""
        main = self.batch_specs[MAIN]
        return main.sequences if isinstance(main, OfSequences) else None

    def memory_size(self, action: ActionParts) -> int:
        """The numbers in a built-in recurrent agent's memory."""
        return 0

    @property
    def views(self) -> int:
        """The most observations that one pass through the encoder takes for each row of a batch."""
        return 1

    @property
    def loss_terms(self) -> int:
        """The terms of the loss for each row of a batch."""
        return 1

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        """The trained networks that follow an encoder with `features` outputs, and `critic_only` more for critics."""
        raise NotImplementedError

    def foreign_code(self) -> list[str]:
        """The names of the agent, encoders and augmentations that come from the user or from kornia."""
        return self.foreign_networks() + self.foreign_augmentations()

    def foreign_networks(self) -> list[str]:
        names = self.name, self.encoder.name, *(one.name for one in self.encoders.values())
        return [name for name in names if name and ":" in name]

    @property
    def explores_by_itself(self) -> bool:
        """False for an agent whose only exploration is the workers' random actions."""
        return self.name not in ("dqn", "r2d2")

    def check_sampling(self) -> None:
        """Refuse to sample from an agent that has no distribution."""
        if not self.explores_by_itself:
            raise InputError(f"{self.name} has no distribution to sample from: it always takes the greedy action.")

    def foreign_augmentations(self) -> list[str]:
        return [entry.name for entry in self.augment if entry.name not in BUILT_IN]

    def check(self, obs: Space, action: Space, *, try_kornia: bool = True) -> None:
        """Raise InputError unless an agent with these settings fits the spaces.

        Kornia augmentations are checked by running them, which loads torch and kornia.
        """
        self._check_action(action)
        self._check_critic_only(obs, action)
        steps = self._check_obs(seen(obs, action))
        if try_kornia and any(step.entry.is_kornia for step in steps):
            from distreplay.agents.augment.kornia_op import check_kornia

            check_kornia(steps)

    def _check_critic_only(self, obs: Space, action: Space) -> None:
        if not self.critic_only:
            return
        if not self.has_actor:
            raise CannotCombine(
                f"agent.critic_only needs an actor apart from the critics, but {self.name} acts by its Q function. "
                "Use sac or recurrent_sac, which take discrete actions too, or drop those keys with replay.storage."
            )
        check_keys(self.critic_only, obs, action)

    def _check_obs(self, obs: Space) -> list[Step]:
        if not any(leaf.low.size for leaf in obs.leaves.values()):
            raise InputError(f"The agent would see nothing: its observation is {obs}. Keep at least one key.")
        steps, images = plan(self.augment, obs, find_images(obs, self.image_layout, self.images))
        self.check_encoders(images)
        return steps

    def check_encoders(self, images: Mapping[str, Image]) -> None:
        """Raise InputError unless the encoders fit these images, as they are after any augmentation."""
        found = f"Its images are {', '.join(images)}." if images else f"It reads none. {IMAGE_RULE}"
        for path in self.encoders:
            if path not in images:
                raise InputError(
                    f"agent.encoders names {path!r}, which the agent does not read as an image. "
                    f"{found}{suggestion(path, list(images))}"
                )
        towers = plan_towers(images, self.encoder, self.encoders)
        if self.encoder.is_pretrained and all(tower.key != DEFAULT_KEY for tower in towers):
            raise InputError(f"agent.encoder.kind is dinov2, but no image is left for it. Remove it. {found}")
        for tower in towers:
            least = tower.settings.least_side
            if min(tower.size) < least:
                raise InputError(
                    f"{tower.key} needs images of at least {least}×{least}, and {next(iter(tower.images))!r} reaches "
                    f"it as {tower.size[0]}×{tower.size[1]}. Use fewer or smaller {tower.key}.kernels and "
                    "strides, or leave both out to have them fitted to it."
                )

    def _check_action(self, action: Space) -> None:
        parts = ActionParts(action)
        needed = self.action_kind
        if not parts.leaf.low.size:
            raise InputError(f"The env's action, {action}, holds no values.")
        if needed not in (parts.kind, "any"):
            wanted = {"box": "one Box", "discrete": "only Discrete, MultiDiscrete or MultiBinary actions"}[needed]
            others = {"box": "sac, td3, xqc, tqc", "discrete": "dqn, btr, sac, r2d2", "mixed": "sac"}[parts.kind]
            raise InputError(
                f"agent.name is {self.name}, which needs {wanted}, but the env's action is {action}. "
                f"Use {others} or recurrent_sac."
            )


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(AgentSettings):
    """The settings shared by agents with a tanh-squashed actor."""

    has_actor: ClassVar[bool] = True
    actor_outputs: ClassVar[int] = 1  # for each dimension of the action

    critics: int = 2  # Q networks, up to 4,096; the target takes the least of them, or in tqc pools them
    actor_hidden: tuple[int, ...] | None = None  # the actor's hidden layers, with the same limits; None: hidden
    actor_lr: float | Schedule | None = None  # None: lr
    actor_every: int = 1  # critic updates for each update of the actor

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("critics", self.critics, most=MAX_COPIES)
        whole("actor_every", self.actor_every)
        check_rate("actor_lr", self.actor_lr, above=0, optional=True)
        check_torso("actor_hidden", self.actor_layers, self.torso)

    @property
    def actor_layers(self) -> tuple[int, ...]:
        return self.hidden if self.actor_hidden is None else self.actor_hidden

    @property
    def critic_outputs(self) -> int:
        return 1

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        width = action.continuous
        outputs = action.choices or self.critic_outputs
        actor = MLPShape((features, *self.actor_layers, self.actor_outputs * width + action.choices), torso=self.torso)
        critics = MLPShape((features + critic_only + width, *self.hidden, outputs), self.critics, torso=self.torso)
        return [actor, critics]

    def _check_action(self, action: Space) -> None:
        super()._check_action(action)
        parts = ActionParts(action)
        if not parts.continuous:
            return
        leaf = parts.box
        if max(-leaf.low.min(), leaf.high.max()) >= NO_ACTION_BOUND:
            raise InputError(
                f"agent.name is {self.name}, which squashes actions into their bounds, but the env's run "
                f"from {leaf.low.min():g} to {leaf.high.max():g}. Set env.action_bounds to those of real actions, such "
                "as [-1, 1]."
            )


@dataclass(frozen=True, kw_only=True)
class OwnAgentSettings(AgentSettings):
    """The settings of a user's own agent, which may use or ignore the common ones."""

    has_actor: ClassVar[bool] = True  # as far as its settings tell

    name: str  # module:Class
    args: dict[str, Any] = field(default_factory=dict)  # keyword arguments for its constructor
    sequences: SequenceSettings | None = None  # set it for a recurrent agent
    batches: dict[str, BatchSettings] = field(default_factory=dict)  # further batches, which update gets by these names

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_import_path(self.name):
            raise InputError(f"name must be an agent's name, or module:Class, not {self.name!r}.")
        if isinstance(self.tau, Schedule):
            raise InputError("tau must be a number for an agent of your own, which reads it once.")
        for name in self.batches:
            if name in (MAIN, "self") or not name.isidentifier() or keyword.iskeyword(name):
                raise InputError(
                    f"batches has the name {name!r}, but each must be a name for an argument of update, and not {MAIN}."
                )

    @property
    def batch_specs(self) -> dict[str, BatchSpec]:
        main = OfSequences(sequences=self.sequences) if self.sequences else OfSteps()
        return {MAIN: main, **{name: batch.spec() for name, batch in self.batches.items()}}

    def for_constructor(self) -> Self:
        """These settings with `lr` as a number. The learner applies any schedule to the agent's optimisers."""
        return replace(self, lr=self.lr.peak) if isinstance(self.lr, Schedule) else self

    def _check_action(self, action: Space) -> None:
        pass

    def _check_obs(self, obs: Space) -> list[Step]:
        return []
