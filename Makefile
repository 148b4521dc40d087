# Each target sets up .venv first, if it has to.
PYTHON ?= python3
BIN := .venv/bin
RUN := $(BIN)/distreplay
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-slow test-lowest test-simulators lint data install bench gpu-check

demo: .venv/robotics.done
	$(RUN) train fetch_reach_her

test: .venv/dev.done
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

# More builds of the compiled update, and more seeds against the replay's twin.
test-slow: .venv/dev.done
	$(BIN)/pytest --numprocesses 2 -m slow

# The quick tests and a run on Ray, with the lowest versions that pyproject.toml allows. The environment takes several
# GB, and is made anew whenever pyproject.toml changes.
LOWEST := .venv/lowest
SLOW := tests/test_package.py tests/runtime/test_cluster.py tests/runtime/test_failures.py tests/runtime/test_on_ray.py

test-lowest: $(LOWEST)/done
	$(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile $(addprefix --ignore=,$(SLOW))
	rm -rf $(LOWEST)/run
	$(LOWEST)/bin/distreplay train bitflip_her env.kwargs.bits=8 learner.count=2 learner.device=cpu run.dir=$(LOWEST)/run

# The tools of the dev extra come second, at their newest, and may change nothing that is installed.
$(LOWEST)/done: pyproject.toml | $(BIN)/pip
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable ".[robotics,mujoco,atari,video,datasets,dinov2,cluster,plot,sb3,ingest,search,wandb,mlflow]"
	$(BIN)/uv pip freeze --quiet --python $(LOWEST) --exclude-editable > $(LOWEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/versions.txt --editable ".[dev]"
	@touch $@

# The adapters on ManiSkill and MuJoCo Playground themselves, each in an environment that also sees .venv's packages.
SIMULATORS := maniskill playground
SITE := import sysconfig; print(sysconfig.get_path('purelib'))

test-simulators: $(SIMULATORS:%=.venv/peers/%.simulator)
	for name in $(SIMULATORS); do \
		.venv/peers/$$name/bin/python -m pytest tests/envs/simulators/test_real_$$name.py || exit 1; \
	done

.venv/peers/%.simulator: .venv/dev.done
	$(PYTHON) -m venv .venv/peers/$*
	$(BIN)/python -c "$(SITE)" > "$$(.venv/peers/$*/bin/python -c "$(SITE)")/main.pth"
	.venv/peers/$*/bin/pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt \
		--editable ".[$*]"
	@touch $@

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/dev.done

bench: .venv/bench.done .venv/peers/fast.done $(patsubst %,.venv/peers/%.done,$(filter tianshou torchrl rllib,$(PARTS)))
	$(BIN)/python -m benchmarks.compare $(PARTS)

# It installs nothing, and takes .venv if there is one. DEVICE=cpu tries the check itself, without a GPU.
DEVICE ?= cuda

gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu --device $(DEVICE)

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

# These peers are large, or pin packages that clash with ours, so they have environments of their own.
fast := torch==2.13.0 sbx-rl==0.28.0 'rltools[mkl]==2.2.1' mujoco==3.8.1 gymnasium-robotics==1.4.2 imageio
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
