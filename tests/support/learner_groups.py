"""Several learners on threads of one process."""

from concurrent.futures import ThreadPoolExecutor

import torch

from distreplay.learning.distributed import TorchLearnerGroup, start_rendezvous

HERE = "127.0.0.1"


def together(function, *arguments):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, *arguments))


def join(cases):
    rendezvous = start_rendezvous(HERE)
    groups = together(
        lambda rank: TorchLearnerGroup((HERE, rendezvous.port), HERE, rank, 2, torch.device("cpu")), range(2)
    )
    for case, learner_group in zip(cases, groups, strict=True):
        case.agent.join(learner_group)
