"""What a resume does with a change to each setting. docs/resuming.md has the same table.

An optional section's own key, such as `replay.priority`, stands for switching it on or off. A schedule, a list and a
dict each count as one setting. `agent.quantiles@tqc` is that key of that agent alone.
"""

from enum import Enum


class Kind(Enum):
    """Each value but that of `FREE` is why the change is refused."""

    FREE = "takes effect"
    TASK = "it may be another task"
    NETWORK = "the saved weights are of another network"
    VALUES = "the learned values would mean something else"
    STEPS = "the stored fields were filled under the old value"
    SCORES = "the best policy was chosen by other scores"
    START = "it holds only at a run's start"


TABLE = {
    Kind.FREE: {
        "agent": """
            lr actor_lr temperature_lr model_lr weight_decay adam_eps grad_clip tau momentum target_every actor_every
            augment double huber target_entropy choice_entropy self_imitation.actor_weight self_imitation.critic_weight
            prior.lr explore_noise target_noise target_noise_clip behaviour_cloning mask_rate backup_temperature ucb
            target_views loss_views window joint_actor_batch noise_repeat drop quantiles@btr sequences.length
            sequences.stride
        """,
        "env": "exclusive",
        "run": "dir code include env_steps stop_at max_seconds max_restarts log_seconds track loggers",
        "replay": """
            capacity shards on_learner n_step min_size compress disk journal max_staleness priority priority.alpha
            priority.eps priority.normalize priority.beta priority.beta_final priority.beta_steps hindsight
            hindsight.strategy hindsight.fraction hindsight.mix hindsight.mix.rollout hindsight.mix.env
            hindsight.mix.achieved hindsight.residual
        """,
        "": "demos ingest",
        "demos": "share",
        "reward": "frames_per_pass actors device",
        "workers": """
            count envs stagger on_learner device threads random_steps epsilon epsilon_start epsilon_final epsilon_steps
            first_priorities piece_steps hang_seconds start_seconds
        """,
        "ingest": """
            port host tls certificate key random_steps epsilon demo_share max_message_bytes max_requests_per_second
        """,
        "learner": "count device threads precision compile cuda_graph batch_size updates_per_step slack publish_every",
        "eval": "every_steps episodes confirm_episodes workers envs video video_every",
        "checkpoint": "every_seconds keep",
        "runtime": "mode address wait_for_nodes node_seconds",
        "runtime.resources.ROLE": "cpus gpus memory custom labels",
    },
    Kind.TASK: {
        "env": """
            id spaces vector kwargs wrappers reward max_episode_steps success pixels resize grayscale action_repeat
            frame_stack atari action_mask schedule action_bounds
        """,
    },
    Kind.NETWORK: {
        "agent": """
            name args torso activation hidden actor_hidden model_hidden normalize images image_layout critics members
            dueling atoms quantiles@tqc weight_norm log_std cell cell_width sequences prior prior.path prior.hidden
            target_deviation encoders
            critic_only
        """,
        "agent.encoder": "name args kind channels kernels strides latent layer_norm model size features architecture",
        "replay": "hindsight.internal_keys",
    },
    Kind.VALUES: {
        "agent": "reward_scale value_limit rescale munchausen softmax_temperature self_imitation",
        "replay": """
            gamma reward_clip reward_clip.low reward_clip.high reward_clip.on hindsight.recompute
            hindsight.achieved_key hindsight.desired_key hindsight.further_keys hindsight.compute_reward
            hindsight.compute_terminated
        """,
    },
    Kind.STEPS: {
        "agent": "sequences.burn_in sequences.stored_state batches",
        "replay": "storage info",
        "demos": "path actions obs reward map split same_task",
        "ingest": "info",
        "": "reward",
        "reward": "path kind image encoder encoder_args size scale subgoal_radius",
    },
    Kind.SCORES: {
        "run": "stop_metric",
        "eval": "max_steps env",
    },
    Kind.START: {
        "agent": "temperature prior.mixing noise",
        "run": "seed init_from init_except",
    },
}


def keys_of(kind: Kind) -> list[str]:
    """Return the dotted keys of one class."""
    return [f"{section}.{name}".lstrip(".") for section, names in TABLE[kind].items() for name in names.split()]


KINDS = {key: kind for kind in Kind for key in keys_of(kind)}


def kind_of(key: str, agent: str) -> Kind:
    """Return the class of a setting, in a run of the named agent. Raises KeyError if the table lacks it."""
    if key.startswith("runtime.resources."):
        key = f"runtime.resources.ROLE.{key.rpartition('.')[2]}"
    return KINDS.get(f"{key}@{agent}") or KINDS[key]
