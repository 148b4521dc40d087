"""Who is in play in a PettingZoo game, read from its `agents` and its flags, which envs keep in many ways."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from distreplay.core.values import BadValue, as_flag

EVERYONE = "__all__"  # RLlib's key for a flag that holds for all agents


class Results(NamedTuple):
    """What a parallel env's step returned, each by agent."""

    obs: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    infos: Mapping[Any, Any]

    def flags(self, agent: Any) -> tuple[bool, bool]:
        return _flag("terminated", self.terminations, agent), _flag("truncated", self.truncations, agent)


class Roster:
    """An agent is in play while it is listed in `agents`, has an observation, and has neither flag.

    One that ends and stays listed has to be out of play by that rule for a further step, before it can come back.
    Otherwise an env that raises each flag only once would never end.
    """

    def __init__(self, possible: Collection[Any]) -> None:
        self._possible = frozenset(possible)
        self.playing: set[Any] = set()
        self.listed: set[Any] = set()
        self._lingering: set[Any] = set()

    def begin(self, agents: Collection[Any], obs: Mapping[Any, Any]) -> None:
        self.read(agents)
        self._lingering = set()
        self.playing = self.listed & obs.keys()
        if not self.playing:
            raise BadValue(f"reset must list at least one agent in agents, with its observation. It lists {agents}.")

    def read(self, agents: Collection[Any]) -> None:
        """Take the env's `agents`, after each of its steps."""
        self.listed = set(agents)
        for agent in self.listed - self._possible:
            raise BadValue(f"its agents has {agent!r}, which is not in possible_agents. List all that may join there.")

    def ends(self, agent: Any, results: Results, is_late: bool) -> tuple[bool, bool]:
        """Return whether an agent that has acted is terminated, and whether truncated. Either takes it out of play.

        One that leaves with neither flag is truncated if the env says that it has not terminated. With no last
        observation there is nothing to bootstrap from, so any end is a termination.
        """
        terminated, truncated = results.flags(agent)
        if agent not in self.listed and not (terminated or truncated):
            truncated = agent in results.terminations
            terminated = not truncated
        truncated = truncated or is_late
        if agent not in results.obs:
            if not (terminated or truncated):
                raise BadValue(f"step must give an observation for {agent!r}, which acted and is still in its agents.")
            terminated = True
        if terminated or truncated:
            self.playing.remove(agent)
            if agent in self.listed:
                self._lingering.add(agent)
        return terminated, truncated

    def admit(self, acted: Collection[Any], results: Results) -> set[Any]:
        """Bring those that join or come back into play, and return them."""
        others = self.listed.difference(acted)
        ready = {agent for agent in others if agent in results.obs and not any(results.flags(agent))}
        self._lingering &= ready.union(acted)
        joining = ready - self._lingering
        self.playing |= joining
        return joining


class Actions(dict[Any, Any]):
    """The actions of the agents in play. An env that looks up one for another listed agent gets a `filler`."""

    def __init__(self, actions: Mapping[Any, Any], listed: Collection[Any], filler: Callable[[Any], Any]) -> None:
        super().__init__(actions)
        self._listed = listed
        self._filler = filler

    def __missing__(self, agent: Any) -> Any:
        if agent not in self._listed:
            raise KeyError(agent)
        return self._filler(agent)


def _flag(name: str, flags: Mapping[Any, Any], agent: Any) -> bool:
    return as_flag(name, flags.get(agent, False)) or as_flag(name, flags.get(EVERYONE, False))
