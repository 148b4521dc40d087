"""Any class of `kornia.augmentation` as an augmentation. The only module here that imports kornia."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import kornia.augmentation
import torch
from torch import Tensor

from distreplay.agents.augment.ops import Op
from distreplay.agents.augment.spec import BUILT_IN, Step, label
from distreplay.agents.preprocessing.images import Image
from distreplay.agents.preprocessing.pixels import as_float, stacked
from distreplay.core.errors import InputError
from distreplay.core.imports import first_line
from distreplay.core.validation import suggestion
from distreplay.core.variables import with_variables


class Kornia(Op):
    """Runs on each picture of a stack (`colours` channels) with one draw, and gives floats in 0..1."""

    def __init__(self, name: str, args: Mapping[str, Any], colours: int = 3) -> None:
        classes = dict(inspect.getmembers(kornia.augmentation, inspect.isclass))
        name = {known.lower(): known for known in classes}.get(name.lower(), name)
        if name not in classes:
            raise InputError(
                f"{name} is not one of {', '.join(BUILT_IN)}, nor a class of kornia.augmentation."
                f"{suggestion(name, [*BUILT_IN, *classes])}"
            )
        known = inspect.signature(classes[name]).parameters
        takes = f"{name} takes {', '.join(known)}."
        if not any(item.kind is item.VAR_KEYWORD for item in known.values()):
            for key in args:
                if key not in known:
                    raise InputError(f"args.{key} is not an argument.{suggestion(key, known)} {takes}")
        given = with_variables(args, "agent.augment.args")
        try:
            # YAML has only lists, and kornia often insists on tuples.
            self.module: Any = classes[name](**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})
        except Exception as error:  # kornia refuses arguments with errors of many types
            raise InputError(
                f"kornia refuses the args {dict(args)}: {first_line(error).rstrip('.')}. {takes}"
            ) from None
        self.colours = colours

    def draw(self, x: Tensor) -> Any:
        return self.module.forward_parameters(torch.Size((len(x), self.colours, *x.shape[-2:])))

    def apply(self, x: Tensor, draw: Any) -> Tensor:
        pictures = as_float(stacked(x)).split(self.colours, 1)
        result = torch.cat([self.module(picture.contiguous(), params=draw) for picture in pictures], 1)
        if result.shape[-2:] != x.shape[-2:]:
            raise InputError(
                f"it turns {x.shape[-2]}×{x.shape[-1]} into {result.shape[-2]}×{result.shape[-1]}, which an "
                "acting agent could not match (use crop or translate to change the size)"
            )
        return result.view(x.shape)

    def probe(self, image: Image) -> None:
        """Raise InputError if the augmentation fails on images like this one. The random state is left as it was."""
        try:
            with torch.random.fork_rng(devices=[]):
                # Enough rows that an augmentation with a low `p` is still likely to run.
                self(torch.rand(32, self.colours, *image.size))
        except Exception as error:
            raise InputError(
                f"It fails on {image.size[0]}×{image.size[1]} pictures of {self.colours} channels: "
                f"{first_line(error).rstrip('.')}. Change its args, or remove it."
            ) from None


def check_kornia(steps: Sequence[Step]) -> None:
    """Run each kornia step on a dummy batch, and raise InputError for one that fails."""
    for index, step in enumerate(steps):
        if step.entry.is_kornia:
            try:
                for image in step.images.values():
                    Kornia(step.entry.name, step.entry.args, image.colours).probe(image)
            except InputError as error:
                raise InputError(f"{label(index, step.entry)}: {error}") from None
