"""What an outside actor's frames take on the link, and the CPU time that packing and unpacking them costs.

    python -m benchmarks.speed.compression

It needs the `atari` and `video` extras. The camera is simulated: a rendered scene, with normal noise on each byte.
"""

import io
import time

import gymnasium
import numpy as np

from benchmarks.common import machine
from benchmarks.frames import play
from distreplay.client.compression import decompress
from distreplay.client.message import Message

STEPS = 100
NOISE = 2.0  # the camera's standard deviation, in steps of a byte


def rendered():
    env = gymnasium.make("Pendulum-v1", render_mode="rgb_array")
    env.reset(seed=0)
    env.action_space.seed(0)
    frames = []
    for _ in range(STEPS):
        env.step(env.action_space.sample())
        frames.append(env.render())
    return np.array(frames)


def with_noise(frames):
    rng = np.random.default_rng(0)
    return np.array([0.8 * frame + 20 + rng.normal(0, NOISE, frame.shape) for frame in frames], np.uint8)


def stacks():
    frames = max(play("Breakout", 4 * STEPS), key=len)
    return frames[np.maximum(np.arange(len(frames))[:, None] + np.arange(-3, 1), 0)]


def measure(name, frames, is_stack=False):
    start = time.process_time()
    message = Message([{"obs": frames}], compressing=True, stacks=["obs"] * is_stack)
    packing = time.process_time() - start
    body = io.BytesIO(message.part(0, message.size))
    start = time.process_time()
    plain = decompress(body, message.unpacked)
    unpacking = time.process_time() - start
    assert plain.endswith(frames.tobytes())
    size = frames.nbytes
    sizes = f"{size / len(frames):,.0f} | {message.size / len(frames):,.0f}"
    print(f"| {name} | {sizes} | {size / packing / 1e6:,.0f} | {size / unpacking / 1e6:,.0f} |")


if __name__ == "__main__":
    print(machine())
    print("| frames | bytes a step | on the link | MB/s packed | unpacked |\n" + "|---" * 5 + "|")
    measure("Breakout, stacks of 4 × 84 × 84", stacks(), is_stack=True)
    scene = rendered()
    measure("Pendulum, rendered at 500 × 500", scene)
    measure("the same, with a camera's noise", with_noise(scene))
