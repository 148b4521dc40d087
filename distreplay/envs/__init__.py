"""Building envs from their settings. Importing this package registers the built-in tasks."""

import gymnasium

gymnasium.register("distreplay/BitFlip-v0", "distreplay.envs.tasks.bitflip:BitFlip")
gymnasium.register("distreplay/Dot-v0", "distreplay.envs.tasks.dot:Dot", max_episode_steps=20)
gymnasium.register("distreplay/DotGoal-v0", "distreplay.envs.tasks.dot:DotGoal", max_episode_steps=20)
gymnasium.register("distreplay/Maze-v0", "distreplay.envs.tasks.maze:Maze", max_episode_steps=600)
gymnasium.register("distreplay/Cue-v0", "distreplay.envs.memory:Cue")
gymnasium.register("distreplay/BlindWalk-v0", "distreplay.envs.memory:BlindWalk")
