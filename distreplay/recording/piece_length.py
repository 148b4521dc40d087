"""How many steps go into one of a worker's pieces, and whether the replay holds what all envs push at once."""

from distreplay.core.errors import InputError
from distreplay.replay.frames.packing import GROUP
from distreplay.replay.plan import BufferPlan

PUSHES_IN_SHARD = 8  # at least; so shards that take turns differ by up to an eighth
MOST_STRETCH = 4  # times the length that the lag asks for, to make `min_size` fit


def piece_length(plan: BufferPlan, *, envs: int, lag: int, min_size: int, most: int) -> int | None:
    """Return each env's share of the `lag`, up to `most` steps. None: episodes stay whole.

    It is long enough that pieces take at most 1.5 times the memory of whole episodes. If the first pieces would
    evict each other before `min_size` steps have come, it is the nearest length at which they do not.
    """
    longest = plan.piece_steps(most)
    if longest is None:
        return None
    shortest = min(_shortest(plan), longest)
    wanted = min(max(lag // envs, shortest), longest)
    lengths = range(shortest, min(MOST_STRETCH * wanted, longest) + 1)
    fitting = [steps for steps in lengths if _holds_first(plan, envs, steps, min_size)]
    return min(fitting, key=lambda steps: abs(steps - wanted), default=wanted)


def check_capacity(plan: BufferPlan, envs: int, piece_steps: int | None, step_limit: int | None) -> None:
    """Refuse a replay that cannot hold one piece or episode of each env, as they may all come at once."""
    if piece_steps and not (step_limit and step_limit <= piece_steps + plan.spec.lookahead):
        rows = piece_steps + _repeated(plan)
        what = f"a piece of {rows:,} observations"
    elif step_limit:
        rows = step_limit + 1
        what = f"an episode of {rows:,} observations"
    else:
        return
    if (needed := _capacity_for(plan, envs, rows)) > plan.capacity:
        raise InputError(
            f"{envs:,} envs can each push {what} at once, and replay.capacity={plan.capacity:,} would evict some "
            f"before they could be drawn. Raise it to {needed:,} or more, or lower workers.envs or workers.count."
        )


def _repeated(plan: BufferPlan) -> int:
    """The rows of a piece that other pieces have too."""
    return plan.spec.history + plan.spec.lookahead + 1


def _shortest(plan: BufferPlan) -> int:
    """Twice the repeated rows. Compressed frames need a whole group too, as each piece stores its own background."""
    compresses = plan.layout.frames and plan.spec.compress != "none"
    return max(2 * _repeated(plan), GROUP if compresses else 0)


def _holds_first(plan: BufferPlan, envs: int, steps: int, min_size: int) -> bool:
    """Whether the replay holds all pieces of that many `steps` until it has `min_size` steps."""
    rounds = -(-min_size // (envs * steps))
    return _capacity_for(plan, rounds * envs, steps + _repeated(plan)) <= plan.capacity


def _capacity_for(plan: BufferPlan, segments: int, rows: int) -> int:
    """The capacity that holds that many segments of `rows` each."""
    in_shard = -(-segments // plan.shards) * rows
    if segments > plan.shards > 1:
        in_shard += in_shard // (PUSHES_IN_SHARD - 1)
    return in_shard * plan.shards
