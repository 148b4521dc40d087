# Each target sets up .venv first, if it has to.
PYTHON ?= python3
BIN := .venv/bin
RUN := $(BIN)/distreplay
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint data install bench

demo: .venv/robotics.done
	$(RUN) train fetch_reach_her

test: .venv/dev.done
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/dev.done

bench: .venv/bench.done .venv/peers/tianshou.done .venv/peers/torchrl.done .venv/peers/rllib.done
	$(BIN)/python -m benchmarks.compare $(PARTS)

data: data/pendulum-v0 data/maze-demos-v0 data/maze-prior.safetensors data/dot-reward.safetensors

data/pendulum-v0: | .venv/datasets.done
	$(RUN) collect pendulum_sac --policy pendulum --noise 0.5 --episodes 100 --out $@

data/maze-demos-v0: | .venv/datasets.done .venv/robotics.done
	$(RUN) collect maze_sac --policy maze --noise 0.3 --episodes 25 --out $@

# Between random cells: the prior sees how the ball moves, and not the task's route.
data/maze-routes-v0: | .venv/datasets.done .venv/robotics.done
	$(RUN) collect maze_sac env.kwargs.random_cells=true --policy maze --episodes 200 --out $@

data/maze-prior.safetensors: | data/maze-routes-v0 .venv/datasets.done
	$(RUN) fit-prior data/maze-routes-v0 --out $@

data/dot-videos: | .venv/video.done
	$(RUN) collect pixels_drq env.max_episode_steps=50 --policy dot --episodes 400 --videos gif --out $@

data/dot-reward.safetensors: | data/dot-videos .venv/video.done
	$(RUN) fit-reward data/dot-videos --size 32 --out $@

# These peers pin packages that clash with ours, so each has an environment of its own.
tianshou := torch==2.13.0 tianshou==2.1.0
torchrl := torch==2.14.1 torchrl==0.14.1 ray==2.61.0
rllib := torch==2.13.0 'ray[rllib]==2.61.0' mujoco==3.8.1 imageio

.venv/peers/%.done: | $(BIN)/pip
	$(PYTHON) -m venv .venv/peers/$*
	.venv/peers/$*/bin/pip install --quiet --disable-pip-version-check --no-compile $($*)
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One extra of pyproject.toml.
.venv/%.done: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing distreplay[$*] into .venv. The first time takes a few minutes."
	$(INSTALL) torch
	$(INSTALL) --editable ".[$*]"
	@touch $@
