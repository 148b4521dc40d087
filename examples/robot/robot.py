"""An outside actor. Gymnasium's pendulum stands in for the hardware, and is stepped 100 times a second.

DISTREPLAY_TOKEN=$(cat runs/robot/token) python robot.py http://127.0.0.1:7100 STEPS
"""

import sys
import time

import gymnasium

import distreplay

url, steps = sys.argv[1], int(sys.argv[2])
env, ended = gymnasium.make("Pendulum-v1"), True
with distreplay.connect(url, spool="spool", action_space=env.action_space) as client:
    for _ in range(steps):
        if ended:
            obs, _ = env.reset()
            client.reset(obs)
        action = client.act(obs)
        obs, reward, terminated, truncated, info = env.step(action)
        client.step(action, obs, reward, terminated, truncated, info)
        ended = terminated or truncated
        time.sleep(0.01)
