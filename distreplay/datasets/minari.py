"""Minari datasets, read and written through Minari."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import new_folder
from distreplay.core.spaces import Space
from distreplay.core.values import as_flag, as_shape, from_torch
from distreplay.datasets.dataset import Dataset, part_of
from distreplay.datasets.hdf5_names import Rename, escape, renamed, renamed_space, unescape
from distreplay.datasets.recording import Recording
from distreplay.replay.episode import Episode

EXTRA = "distreplay_extra"  # the entry of a Minari episode's infos that holds the extra fields
INFO_NAMED_EXTRA = "distreplay%5Fextra"  # where an info of that very name goes
ESCAPED = "distreplay_escaped_keys"  # in the metadata: its keys are written as `hdf5_names` says
RECORDING = "distreplay_recording"  # in the metadata

log = logging.getLogger(__name__)


def write_dataset(
    path: str | os.PathLike[str],
    episodes: Iterable[Episode],
    observation_space: Any,
    action_space: Any,
    *,
    recording: Recording | None = None,
) -> int:
    """Write a Minari dataset, whole or not at all, with lossless images. Returns its number of steps.

    `minari.load_dataset` finds it by its folder's name, when `MINARI_DATASETS_PATH` is the folder above. Leaves
    that are not arrays, such as text, are left out. A `Dataset` that is given as the episodes keeps its `recording`.
    """
    if recording is None and isinstance(episodes, Dataset):
        recording = episodes.recording
    minari = _minari()
    folder = Path(os.path.abspath(Path(path).expanduser()))
    obs, action = Space.of(observation_space), Space.of(action_space, "action")
    if left_out := obs.non_arrays:
        log.warning("The dataset leaves out what is not an array: %s.", ", ".join(map(obs.label, left_out)))
        obs = obs.without(left_out)
    with new_folder(folder) as new:
        make = minari.dataset.minari_storage.MinariStorage.new
        spaces = [renamed_space(space, escape).to_gymnasium() for space in (obs, action)]
        storage = make(new / "data", *spaces, jpeg_encoding=False)
        name = re.sub(r"[^-\w]", "_", folder.name)
        name = name if re.search(r"-v\d+$", name) else f"{name}-v0"
        storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, ESCAPED: True})
        if recording:
            storage.update_metadata({RECORDING: asdict(recording)})
        identities = []

        def buffers() -> Iterator[Any]:
            for episode in episodes:
                identities.append({"distreplay_id": -1 if episode.id is None else episode.id, "start": episode.start})
                yield _to_minari(episode, obs, action)

        storage.update_episodes(buffers())
        if not identities:
            raise InputError("There are no episodes to write.")
        storage.update_episode_metadata(identities)
        return int(storage.total_steps)


def from_minari(data: Path, split: bool) -> Dataset:
    minari = _minari()

    def unreadable(error: Exception) -> CorruptError:
        return CorruptError(f"Minari cannot read the dataset in {data}: {type(error).__name__}: {error}")

    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
        # Without these, Minari would run whatever code the file names as its env.
        metadata["observation_space"], metadata["action_space"]
        dataset = minari.MinariDataset(data)
        recording = Recording(**metadata[RECORDING]) if RECORDING in metadata else None
        env_spec = json.loads(metadata.get("env_spec") or "{}")
        wrappers = [(one["name"], one["kwargs"]) for one in env_spec.get("additional_wrappers", ())]
    except Exception as error:
        raise unreadable(error) from None
    rename = unescape if metadata.get(ESCAPED) else str

    def episodes() -> Iterator[tuple[int, Episode]]:
        try:
            about = dataset.storage.get_episode_metadata(dataset.episode_indices)
            for number, (stored, identity) in enumerate(zip(dataset.iterate_episodes(), about, strict=True)):
                episode = _from_episode_data(stored, identity, rename)
                terminated, truncated = (np.ravel(flags) != 0 for flags in (stored.terminations, stored.truncations))
                if not (terminated | truncated)[:-1].any():
                    yield number, episode
                elif split:
                    yield from ((number, part) for part in _split(episode, terminated, truncated))
                else:
                    raise _ends_inside(f"Episode {number} of {data}", episode, terminated, truncated)
        except InputError:
            raise
        except Exception as error:
            raise unreadable(error) from None

    obs = renamed_space(Space.of(dataset.observation_space), rename)
    action = renamed_space(Space.of(dataset.action_space, "action"), rename)
    return Dataset(obs, action, episodes, recording, wrappers)


def _minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ModuleNotFoundError as error:
        raise InputError(
            f'Minari datasets need {error.name}, from the datasets extra. Run `pip install ".[datasets]"` in the '
            "distreplay clone."
        ) from None
    return minari


def _from_episode_data(episode: Any, identity: Mapping[str, Any], rename: Rename) -> Episode:
    steps = len(episode.rewards)

    def per_step(entries: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Keep the arrays with a row for each step, less the row that Minari stores for the reset."""
        arrays = {name: value for name, value in entries.items() if isinstance(value, np.ndarray) and value.ndim}
        return {rename(name): value[-steps:] for name, value in arrays.items() if len(value) in (steps, steps + 1)}

    infos, ours = episode.infos or {}, "distreplay_id" in identity
    return Episode(
        obs=renamed(episode.observations, rename),
        action=renamed(episode.actions, rename),
        reward=episode.rewards,
        terminated=bool(episode.terminations[-1]),
        extra=per_step(infos.get(EXTRA, {})),
        info=per_step(infos),
        reset_info={rename(name): x[0] for name, x in infos.items() if np.shape(x)[:1] == (steps + 1,)},
        id=int(identity["distreplay_id"]) if ours and identity["distreplay_id"] != -1 else None,
        start=int(identity["start"]) if ours else 0,
    )


def _ends_inside(name: str, episode: Episode, terminated: np.ndarray, truncated: np.ndarray) -> InputError:
    at = int(np.argmax(terminated | truncated))
    return InputError(
        f"{name} {'terminates' if terminated[at] else 'is truncated'} at step {episode.start + at}, but has "
        f"{len(episode)} steps. To end an episode at each such flag, set demos.split=true; or give `export` --split, "
        "or `read_dataset` split=True."
    )


def _split(episode: Episode, terminated: np.ndarray, truncated: np.ndarray) -> Iterator[Episode]:
    """Yield the parts between the flags, less the steps that may cross a reset.

    The observation after a flag may be an episode's last or the next one's first. So the step from it is left out,
    and so is a truncated step to it, which would bootstrap from it.
    """
    last = len(episode) - 1
    first = 0
    for end in [*np.flatnonzero((terminated | truncated)[:-1]).tolist(), last]:
        stop = end + 1 if terminated[end] or end == last else end
        if first < stop:
            yield replace(part_of(episode, first, stop), terminated=bool(terminated[end]), id=None)
        first = end + 2


def _to_minari(episode: Episode, obs: Space, action: Space) -> Any:
    steps, terminated = len(episode), as_flag("terminated", episode.terminated)

    def filled(value: Any) -> Any:
        """Put zeros in the place of each part that a Tuple lacks, to match `Space.to_gymnasium`."""
        if isinstance(value, dict):
            return {key: filled(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(filled, value))
        return np.zeros(steps + 1, np.int64) if value is None else value

    def with_reset_row(entries: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {escape(name): np.asarray(from_torch(value)) for name, value in entries.items()}
        return {name: np.concatenate((np.zeros_like(value[:1]), value)) for name, value in arrays.items()}

    last = np.arange(steps) == steps - 1
    infos = with_reset_row(episode.info)
    for name in episode.reset_info.keys() & episode.info.keys():
        infos[escape(name)][0] = episode.reset_info[name]
    if EXTRA in infos:
        infos[INFO_NAMED_EXTRA] = infos.pop(EXTRA)
    if episode.extra:
        infos[EXTRA] = with_reset_row(episode.extra)
    return _minari().data_collector.EpisodeBuffer(
        observations=renamed(filled(obs.convert(episode.obs, (steps + 1,), episode.start)), escape),
        actions=renamed(action.convert(episode.action, (steps,), episode.start), escape),
        rewards=as_shape("reward", episode.reward, (), (steps,)).astype(np.float64),
        terminations=last & terminated,
        truncations=last & (not terminated),
        infos=infos,
    )
