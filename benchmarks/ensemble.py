"""What a SUNRISE update with five members costs against one with a single member, on one thread.

python -m benchmarks.ensemble
"""

import torch
from gymnasium import spaces

from benchmarks.common import machine, race
from distreplay.agents.algorithms.sunrise_settings import SunriseSettings
from distreplay.agents.base import Transitions
from distreplay.agents.build import build_agent
from distreplay.core.spaces import Space

OBS, ACTION = Space.of(spaces.Box(-8, 8, (3,))), Space.of(spaces.Box(-2, 2, (1,)), "action")


def updater(members, width, size):
    agent = build_agent(SunriseSettings(members=members, hidden=(width, width)), OBS, ACTION)
    mask = torch.rand(size, members) < 0.5
    mask[torch.arange(size), torch.randint(members, (size,))] |= ~mask.any(1)
    obs, next_obs = ({"obs": torch.randn(size, 3)} for _ in range(2))
    ones = torch.ones(size)
    batch = Transitions(obs, torch.rand(size, 1), torch.randn(size), next_obs, 0.98 * ones, ones, {"mask": mask})
    return lambda: agent.update(batch)


if __name__ == "__main__":
    print(machine())
    torch.set_num_threads(1)
    for width, size in ((64, 256), (256, 256)):
        times = race({members: updater(members, width, size) for members in (1, 5)}, 6400 // width)
        one, five = times[1] * 1e3, times[5] * 1e3
        print(f"{width} × {width}, batch {size}: one member {one:.2f} ms, five {five:.2f} ms, {five / one:.2f}×")
