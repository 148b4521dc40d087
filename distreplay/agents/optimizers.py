"""Adam, target networks with Polyak averaging, and gradient averaging for a user's `torch.optim` optimisers.

Adam calls torch's fused kernel directly. Building a `torch.optim` optimiser imports the compiler, which takes
seconds, and its `step` spends longer in Python than a small network spends in the kernel.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from distreplay.agents.learner_group import SINGLE_LEARNER, LearnerGroup
from distreplay.agents.networks.encoders import OwnEncoder
from distreplay.agents.rates import Rate
from distreplay.agents.tracing import tracing
from distreplay.core.schedule import Schedule

# The moments of a dead unit decay into denormal numbers and stay there, and Intel CPUs are many times slower
# on those. Moments this small move no weight, and cannot decay that far between two sweeps.
NEGLIGIBLE = 1e-25
SWEEP_EVERY = 100
Net = TypeVar("Net", bound=nn.Module)


class Adam:
    """Adam with the usual betas, and AdamW's weight decay. Moments are allocated at first use, so workers hold none."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Schedule,
        grad_clip: float | None = None,
        weight_decay: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        self.params = list(params)
        self.lr = Rate(lr)
        self.grad_clip = grad_clip
        self.weight_decay = float(weight_decay)
        self.eps = eps
        self.after_step: Callable[[], None] | None = None  # for a projection of the weights
        self.learner_group = SINGLE_LEARNER

    def minimize(self, loss: Tensor) -> None:
        """Take one step that lowers `loss`. Gradients are computed only for this optimiser's parameters."""
        self.step(torch.autograd.grad(loss, self.params, materialize_grads=True))

    @torch.no_grad()
    def step(self, grads: Sequence[Tensor]) -> None:
        # The kernel walks raw memory, so each gradient must be laid out like its parameter.
        grads = [
            grad if grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)
            for grad, param in zip(self.learner_group.means(grads), self.params, strict=True)
        ]
        if self.grad_clip is not None:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
            grads = list(torch._foreach_mul(grads, (self.grad_clip / norm).clamp_(max=1)))
        count = self.count.add_(1)
        steps = [count.float()] * len(grads)
        first, second = self._moments
        kernel = torch._fused_adamw_ if self.weight_decay else torch._fused_adam_
        kernel(
            self.params, grads, first, second, [], steps, lr=self.lr.value, beta1=0.9, beta2=0.999,
            weight_decay=self.weight_decay, eps=self.eps, amsgrad=False, maximize=False,
        )  # fmt: skip
        if self.after_step:
            self.after_step()
        if count.is_cpu and not tracing() and int(count) % SWEEP_EVERY == 0:  # a compiled step always sweeps
            for moment in (*first, *second):
                moment.copy_(F.hardshrink(moment, NEGLIGIBLE))

    def tensors(self) -> dict[str, Tensor]:
        """The step count and the moments by name. They are not copies, so writing to them loads a state."""
        named = {"count": self.count}
        for kind, moments in zip(("first", "second"), self._moments, strict=True):
            named |= {f"{kind}.{index}": moment for index, moment in enumerate(moments)}
        return named

    @cached_property
    def count(self) -> Tensor:
        """The number of steps taken. It is on the weights' device, so that replaying a CUDA graph advances it."""
        return self.params[0].new_zeros((), dtype=torch.int64)

    @cached_property
    def _moments(self) -> tuple[list[Tensor], list[Tensor]]:
        first = [torch.zeros_like(param) for param in self.params]
        return first, [moment.clone() for moment in first]


class TargetNetworks:
    """Frozen copies of networks in `eval` mode. `add` makes one, and `move` takes all a step toward their originals.

    Trained parameters are averaged. Buffers and frozen parameters are copied, as they may hold counts or infinities.
    The frozen parameters of a user's encoder are shared.
    """

    def __init__(self) -> None:
        self.online: list[Tensor] = []
        self.targets: list[Tensor] = []
        # Held by module and name, since moving a module to a device replaces its buffers.
        self._copied: list[tuple[nn.Module, nn.Module, str]] = []

    def add(self, network: Net) -> Net:
        encoders = (part for part in network.modules() if isinstance(part, OwnEncoder))
        shared = {id(param): param for encoder in encoders for param in encoder.shared_with_copies()}
        target = copy.deepcopy(network, dict(shared)).requires_grad_(False).eval()
        averaged = {name: x for name, x in network.named_parameters() if x.requires_grad}
        self.online += averaged.values()
        self.targets += map(target.get_parameter, averaged)
        saved = network.state_dict()
        for name, x in (*network.named_parameters(), *network.named_buffers()):
            if name in saved and name not in averaged and id(x) not in shared:
                owner, _, attribute = name.rpartition(".")
                self._copied.append((network.get_submodule(owner), target.get_submodule(owner), attribute))
        return target

    @torch.no_grad()
    def move(self, rate: float | Tensor) -> None:
        if isinstance(rate, Tensor):
            for average, source in zip(self.targets, self.online, strict=True):
                average.lerp_(source, rate)
        else:
            torch._foreach_lerp_(self.targets, self.online, rate)
        for network, target, name in self._copied:
            getattr(target, name).copy_(getattr(network, name))


def trainable(*networks: nn.Module) -> Iterable[Tensor]:
    return (param for network in networks for param in network.parameters() if param.requires_grad)


def average_gradients(optimizer: Optimizer, learner_group: LearnerGroup) -> None:
    def before_step(*_: object) -> None:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        for grad, mean in zip(grads, learner_group.means(grads) if grads else (), strict=True):
            grad.copy_(mean)

    optimizer.register_step_pre_hook(before_step)
