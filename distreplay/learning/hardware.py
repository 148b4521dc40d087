"""Choosing the learner's device and precision, and setting its process up for speed."""

import contextlib
import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from distreplay.agents.settings import AgentSettings
from distreplay.core.errors import InputError

CPU_INFO = Path("/proc/cpuinfo")
WIDE = 128  # units in each layer, from which bfloat16 is the faster on a CPU
WIDE_COMPILED = 64  # the same, in the compiled update's own product
_MAX_FAST = 1  # these three are parameters of glibc's mallopt
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Hardware:
    """Where a learner computes, and in which precision."""

    device: torch.device
    precision: str
    is_repeatable: bool = False  # whether results must follow from the seed alone, as a serial run's do

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def choose_kernels(self) -> None:
        """Tell a GPU what it may use. By default cuDNN rounds float32 to TF32's 10 bits, and adds in any order.

        These switches are the process's, and a simulator may set them whenever it is seeded.
        """
        if not self.is_gpu:
            return
        torch.backends.cudnn.allow_tf32 = self.precision != "float32"
        if self.precision == "float32":
            torch.set_float32_matmul_precision("highest")
        if self.is_repeatable:
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.benchmark = False

    def __str__(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.is_gpu else ""
        return f"{self.device}{name}, in {self.precision}"


def pick_device(name: str, count: int = 1, setting: str = "learner.device") -> torch.device:
    """Resolve the value of a `setting`, and check that this machine has a GPU for each of `count` users."""
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(("cuda" if found else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) + count > found:
        raise InputError(
            f"{setting}={name} needs {(device.index or 0) + count} GPU, but torch {torch.__version__} finds "
            f"{found}. Set {setting}=cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def pick_precision(name: str, device: torch.device, agent: AgentSettings, compiles: bool) -> str:
    """Resolve `learner.precision`. `auto` is bfloat16 with hardware support, and on a CPU only for wide layers."""
    if name != "auto":
        return name
    if device.type == "cuda":
        pays = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        least = WIDE_COMPILED if compiles and has_own_product_in_bfloat16() else WIDE
        pays = cpu_has_bfloat16() and len(agent.hidden) > 1 and min(agent.hidden) >= least
    return "bfloat16" if pays else "float32"


def cpu_features(info: Path = CPU_INFO) -> list[str]:
    """The instruction sets that Linux lists for this CPU."""
    found = info.exists() and re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text(), re.MULTILINE)
    return found[1].split() if found else []


def cpu_has_bfloat16(info: Path = CPU_INFO) -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu_features(info))


def has_own_product_in_bfloat16() -> bool:
    """Whether the compiled update uses its own. With AMX, torch's is the faster."""
    return {"avx512_bf16", "amx_bf16"}.intersection(cpu_features()) == {"avx512_bf16"}


def keep_freed_memory() -> None:
    """Have glibc keep freed memory. Otherwise each update pays hundreds of page faults to get it back."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 256 << 20)
        mallopt(_MAX_FAST, 0)  # no fast bins, which each freed tensor would have it empty again
