"""Which GPUs and which network a private Ray's actors are given. Ray is told of GPUs that need not exist."""

import os
from contextlib import closing
from functools import partial

from distreplay.config.schema import load_config
from distreplay.runtime import launch
from distreplay.runtime.backends import OnRay
from distreplay.runtime.ray import compat
from distreplay.runtime.roles import Role


def test_a_numbered_gpu_keeps_its_number_and_nccl_keeps_to_loopback(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", machine := "6,1,4,0,7,3,5,2")
    monkeypatch.setattr(compat, "init_local", partial(compat.init_local, num_gpus=8))

    def variables():
        return os.environ.copy()

    needs = launch.check(load_config("pendulum_sac", ["learner.device=cuda:5"]).resolved(), here=False)
    with closing(OnRay(needs)) as backend:
        learner, worker = (backend.spawn(role, False) for role in (Role.LEARNER, Role.WORKER))
        for actor in (learner, worker):
            actor.create(variables)
        learners, workers = (actor.call(dict.copy).result() for actor in (learner, worker))
    assert (backend.learner_device, learners["CUDA_VISIBLE_DEVICES"]) == ("cuda:5", machine)
    assert workers["CUDA_VISIBLE_DEVICES"] == "" and learners["NCCL_SOCKET_IFNAME"] == "=lo"
