"""The discrete part of an action space: branches of choices, and the masks that forbid some of them."""

import torch
from torch import Tensor, nn

from distreplay.agents.base import Obs
from distreplay.agents.networks.heads import dueling
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space


class Choices(nn.Module):
    """Works on *rows*: B states of K branches are B·K rows, each as wide as the largest branch.

    A network gives `total` outputs, one for each choice. For a Discrete action the rows are just those.
    """

    def __init__(self, action: Space) -> None:
        super().__init__()
        parts = ActionParts(action)
        places, exists = map(torch.from_numpy, parts.grid)
        self.branches, self.width = places.shape
        self.total = parts.choices
        self.shape = parts.leaf.shape
        self.even = bool(exists.all())
        self.action_mask = action.action_mask
        self.alone = not parts.continuous
        self.places, self.exists, self.firsts, self.columns = (
            nn.Buffer(torch.as_tensor(x), persistent=False)
            for x in (places.flatten(), exists, parts.firsts, parts.choice_columns)
        )
        self.is_first = nn.Buffer(torch.arange(self.width) == 0, persistent=False)

    def rows(self, out: Tensor) -> Tensor:
        """Outputs (B, total, ...) as rows (B·K, width, ...)."""
        return (out if self.even else out.index_select(1, self.places)).reshape(-1, self.width, *out.shape[2:])

    def dueling(self, out: Tensor) -> Tensor:
        """Rows of Q from (B, 1 + total): one value, and advantages that are centred within each branch."""
        if self.branches == 1:
            return dueling(out)
        advantage = self.rows(out[:, 1:]).view(-1, self.branches, self.width)
        centre = (advantage * self.exists).sum(2, keepdim=True) / self.exists.sum(1, keepdim=True)
        return (advantage + (out[:, :1, None] - centre)).flatten(0, 1)

    def legal(self, obs: Obs) -> Tensor | None:
        """Rows that say which choices are legal, or None if all are. An absent branch has only its first."""
        count = next(iter(obs.values())).shape[0]
        exists = None if self.even else self.exists.repeat(count, 1)
        if self.action_mask is None:
            return exists
        legal = self._flags(obs)
        legal = legal | (~legal.any(1, keepdim=True) & self.is_first)
        return legal if exists is None else legal & exists

    def weights(self, obs: Obs) -> Tensor | None:
        """Each branch's weight (K, B) in a mean over the branches, or None if all count alike.

        An absent branch has 0, so it is neither trained nor bootstrapped from. If all are absent, their first choices
        are the one action there is, and all count.
        """
        if self.action_mask is None or self.branches == 1:
            return None
        present = self._flags(obs).any(1).view(-1, self.branches)
        counted = (present | ~present.any(1, keepdim=True)).float()
        return (counted / counted.mean(1, keepdim=True)).T

    def index(self, action: Tensor) -> Tensor:
        """The place (B·K, 1) in its row of each choice in some actions."""
        flat = action.reshape(action.shape[0], -1)
        return ((flat if self.alone else flat.index_select(1, self.columns)).long() - self.firsts).view(-1, 1)

    def picked(self, rows: Tensor, action: Tensor) -> Tensor:
        """The entries (K, B) of the choices in some actions."""
        return rows.gather(1, self.index(action)).view(-1, self.branches).T

    def to_env(self, index: Tensor) -> Tensor:
        """Actions from a place (B·K,) in each row. Beside continuous values, they are only the choices (B, K)."""
        chosen = index.view(-1, self.branches) + self.firsts
        return chosen.view(-1, *self.shape) if self.alone else chosen

    def mean(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """Average each state's branches: (B·K, ...) to (B, ...)."""
        if self.branches == 1:
            return values
        by_state = values.view(-1, self.branches, *values.shape[1:])
        return weighted(by_state, None if weights is None else weights.T).mean(1)

    def one_hot(self, action: Tensor, weights: Tensor | None = None) -> Tensor:
        """Actions as (B, total). Each choice is marked with 1, or with its branch's weight."""
        places = self.index(action).view(-1, self.branches) + self.places[:: self.width]
        blank = torch.zeros(action.shape[0], self.total, device=action.device)
        return blank.scatter_(1, places, 1) if weights is None else blank.scatter_(1, places, weights.T)

    def _flags(self, obs: Obs) -> Tensor:
        """The masks as rows. A place that does not exist repeats its branch's first choice."""
        assert self.action_mask
        leaves = [obs[path].reshape(obs[path].shape[0], -1)[:, -n:] for path, n in self.action_mask.widths.items()]
        return self.rows(torch.cat([leaf != 0 for leaf in leaves], 1))


def weighted(values: Tensor, weights: Tensor | None) -> Tensor:
    """Multiply values by any `Choices.weights`, which have their first two axes."""
    return values if weights is None else values * weights.reshape(*weights.shape, *[1] * (values.ndim - 2))


def only_legal(rows: Tensor, legal: Tensor | None) -> Tensor:
    """Put -∞ in the place of each illegal choice, for a maximum or a softmax."""
    return rows if legal is None else rows.masked_fill(~legal, -torch.inf)
