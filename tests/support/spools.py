"""Writing steps into a spool with no client, and so with no check of their spaces."""

from distreplay.client.spool_adder import ONLY_ENV, SpoolAdder, as_steps, one_row


def begin(spool, obs):
    spool.adder = SpoolAdder(spool)
    spool.adder.begin(ONLY_ENV, one_row(obs))


def step(spool, action, obs, reward, ends, info):
    spool.adder.add(as_steps(spool.run, action, obs, reward, ends, info))
