"""Fitting a reward to videos (XIRL, Zakka et al. 2021)."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from kornia import augmentation
from torch import Tensor, nn

from distreplay.agents.optimizers import Adam
from distreplay.core.errors import InputError, RunError
from distreplay.core.validation import whole
from distreplay.rewards.encoder import Embedder, Encoder, as_input, network
from distreplay.rewards.model import RewardModel, classifier_reward, unit
from distreplay.rewards.videos import Video

EMBEDDING = 32
TEMPERATURE = 0.1
VIDEOS, FRAMES = 4, 15  # in a batch
LR = 1e-3
MIN_VIDEOS = 4
MAX_HELD_OUT = 20
MAX_PLOTTED = 10
MAX_UPDATES, MAX_SUBGOALS, MAX_SEED = 10**9, 100, 2**64 - 1  # torch takes a seed of 64 bits
TAU_FRAMES = 200  # Kendall's τ is computed on at most this many evenly spaced frames of a video
STARTS, ALIGNED = 6, 0.6  # training starts anew up to STARTS times, until the training videos' τ reaches ALIGNED
FIRST_LOGIT = -3.0  # a classifier is scaled so that its mean logit on first frames is no lower than this
STALLING = 3.0  # the least radius of a subgoal, in radii of the last

Progress = Callable[[int], None] | None  # gets the number of updates done


@dataclass(frozen=True)
class Fit:
    model: RewardModel
    tau: float  # Kendall's, over all pairs of held-out videos
    curves: dict[str, np.ndarray]  # each held-out video's reward, frame by frame

    def plot(self, path: Path) -> None:
        """Draw the learned reward over time for the first few held-out videos."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        shown = list(self.curves.items())[:MAX_PLOTTED]
        lines = [axes.plot(rewards)[0] for _, rewards in shown]
        axes.set(xlabel="frame", ylabel="learned reward", title=f"Held-out videos, Kendall's τ = {self.tau:.2f}")
        names = [Path(name).name[-30:] for name, _ in shown]
        legend = figure.legend(lines, names, loc="outside right upper", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        figure.savefig(path, dpi=110)


def fit_reward(
    videos: Sequence[Video],
    objective: str = "tcc",
    *,
    encoder: Encoder | None = None,
    updates: int = 2000,
    subgoals: int = 3,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = None,
) -> Fit:
    """Train an encoder by `tcc` or as a `classifier`; or with a frozen `encoder`, only find the goals.

    A fifth of the videos, from 2 to 20, are held out from all of that.
    """
    whole("updates", updates, least=0, most=MAX_UPDATES)
    whole("subgoals", subgoals, most=MAX_SUBGOALS)
    whole("seed", seed, least=0, most=MAX_SEED)
    if len(videos) < MIN_VIDEOS:
        raise InputError(f"A reward needs at least {MIN_VIDEOS} videos, two to hold out, but there are {len(videos)}.")
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(videos))
    count = min(max(len(videos) // 5, 2), MAX_HELD_OUT)
    held_out = [videos[i] for i in sorted(order[:count])]
    train = [videos[i] for i in order[count:]]
    size = (videos[0].frames.shape[1], videos[0].frames.shape[2])
    weights = {}
    if encoder is None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            encoder = trained = _trained(train, objective, updates, rng, device, progress)
        _calibrate(trained, train, objective, Embedder(trained, size, device=device))
        weights = {name: value.cpu().numpy() for name, value in trained.state_dict().items()}
    else:
        objective = "frozen"
    embed = Embedder(encoder, size, device=device)

    marks = np.linspace(0, 1, subgoals + 1)
    at_marks = np.array([embed(v.frames[np.rint(marks * (len(v.frames) - 1)).astype(int)]) for v in train])
    goal = at_marks[:, -1].mean(0)
    start = float(np.linalg.norm(at_marks[:, 0] - goal, axis=1).mean())
    if not start > 0:
        raise InputError("The encoder gives the videos' first and last frames one embedding, so it shows no progress.")
    passed = unit(at_marks[:, 1:])
    centres = unit(passed.mean(0))
    radii = np.quantile(np.linalg.norm(passed - centres, axis=2), 0.75, axis=0)
    # Advancing lowers the reward. So waiting just outside a subgoal must pay less than going on to the last.
    radii[:-1] = np.maximum(radii[:-1], STALLING * radii[-1])
    model = RewardModel(objective, size, goal, 1 / start, centres, radii, weights)

    embedded = [embed(video.frames) for video in held_out]
    reward = classifier_reward if objective == "classifier" else model.distance_reward
    return Fit(model, mean_tau(embedded), {video.name: reward(e) for video, e in zip(held_out, embedded, strict=True)})


def cycle_loss(embeddings: Tensor, times: Tensor) -> Tensor:
    """The cycle-consistency loss: a frame's soft nearest neighbour in another video must lead back to its time.

    `embeddings` is (videos, frames, D), and `times` (videos, frames) runs from 0 to 1.
    """
    first, second = torch.tensor(list(itertools.permutations(range(len(embeddings)), 2))).T

    def attention(queries: Tensor, keys: Tensor) -> Tensor:
        return (-(queries[:, :, None] - keys[:, None]).square().mean(3) / TEMPERATURE).softmax(2)

    u = embeddings[first]
    v = embeddings[second]
    back = attention(attention(u, v) @ v, u)
    return F.mse_loss((back @ times[first, :, None]).squeeze(2), times[first])


def kendall_tau(u: np.ndarray, v: np.ndarray) -> float:
    """Kendall's τ-b between the order of `u`'s frames and that of their nearest frames in `v`; 0 if all tie."""
    nearest = (np.square(v).sum(1) - 2 * u @ v.T).argmin(1)
    signs = np.sign(nearest[None] - nearest[:, None])[np.triu_indices(len(u), 1)]
    return float(signs.sum() / np.sqrt(len(signs) * np.count_nonzero(signs))) if signs.any() else 0.0


def mean_tau(embedded: Sequence[np.ndarray]) -> float:
    """The mean of `kendall_tau` over all ordered pairs of videos."""
    thinned = [e[np.unique(np.linspace(0, len(e) - 1, TAU_FRAMES).round().astype(int))] for e in embedded]
    return float(np.mean([kendall_tau(u, v) for u, v in itertools.permutations(thinned, 2)]))


def _trained(
    videos: Sequence[Video], objective: str, updates: int, rng: np.random.Generator, device: str, progress: Progress
) -> nn.Module:
    """Train the built-in encoder by temporal cycle consistency (`tcc`), or as a classifier of last frames.

    Cycles close just as well when some videos are aligned backwards, and training does not leave that state.
    So the first fifth is repeated from new weights until the training videos align, and the best start goes on.
    """
    size = videos[0].frames.shape[1], videos[0].frames.shape[2]
    loss_of = _tcc_loss if objective == "tcc" else _classifier_loss
    augment = nn.Sequential(
        augmentation.RandomAffine(0, translate=(0.06, 0.06), padding_mode="border", p=0.8),
        augmentation.RandomContrast((0.8, 1.2), p=0.5),
    )

    def train(net: nn.Module, optimizer: Adam, steps: range) -> None:
        for update in steps:
            optimizer.lr.value = LR * min(1.0, 2 * (1 - update / updates))
            loss = loss_of(lambda frames: net(augment(as_input(frames, device))), videos, rng)
            optimizer.minimize(loss)
            if progress:
                progress(update + 1)
        if steps and not loss.isfinite():
            raise RunError("The loss turned NaN while the reward was fitted.")

    starts: list[tuple[float, nn.Module, Adam]] = []
    while len(starts) < STARTS:
        net = network(size, EMBEDDING if objective == "tcc" else 1)
        embed = Embedder(net, size, device=device)
        optimizer = Adam(net.parameters(), LR)
        train(net, optimizer, range(updates // 5))
        starts.append((mean_tau([embed(video.frames) for video in videos[:MAX_HELD_OUT]]), net, optimizer))
        if objective != "tcc" or starts[-1][0] >= ALIGNED:
            break
    _, net, optimizer = max(starts, key=lambda start: start[0])
    train(net, optimizer, range(updates // 5, updates))
    return net


@torch.no_grad()
def _calibrate(net: nn.Module, videos: Sequence[Video], objective: str, embed: Embedder) -> None:
    """Shift or scale the last layer, which the loss leaves free. No distance and no decision changes.

    Cycles ignore the embeddings' origin, but their unit vectors all but coincide unless it lies among them. And a
    classifier grows so sure that its sigmoid is 0 everywhere but on the goal, which leaves an agent nothing to climb.
    """
    *_, weight, bias = net.parameters()
    if objective == "tcc":
        bias.sub_(torch.from_numpy(np.concatenate([embed(video.frames) for video in videos]).mean(0)).to(bias))
    elif (first := float(embed([video.frames[0] for video in videos]).mean())) < FIRST_LOGIT:
        weight.mul_(FIRST_LOGIT / first)
        bias.mul_(FIRST_LOGIT / first)


def _tcc_loss(embed: Callable[[np.ndarray], Tensor], videos: Sequence[Video], rng: np.random.Generator) -> Tensor:
    chosen = [videos[i].frames for i in rng.choice(len(videos), min(VIDEOS, len(videos)), replace=False)]
    picks = [np.sort(rng.choice(len(frames), FRAMES, replace=len(frames) < FRAMES)) for frames in chosen]
    embeddings = embed(np.concatenate([frames[pick] for frames, pick in zip(chosen, picks, strict=True)]))
    times = np.array([pick / (len(frames) - 1) for frames, pick in zip(chosen, picks, strict=True)])
    return cycle_loss(embeddings.view(len(chosen), FRAMES, -1), torch.from_numpy(times).to(embeddings))


def _classifier_loss(net: Callable[[np.ndarray], Tensor], videos: Sequence[Video], rng: np.random.Generator) -> Tensor:
    chosen = [videos[i].frames for i in rng.integers(len(videos), size=VIDEOS * FRAMES)]
    is_last = np.arange(len(chosen)) % 2 == 0
    batch = [f[-1 if last else rng.integers(len(f) - 1)] for f, last in zip(chosen, is_last, strict=True)]
    logits = net(np.array(batch))[:, 0]
    return F.binary_cross_entropy_with_logits(logits, torch.from_numpy(is_last).to(logits))
