"""The stamp at the end of a served policy's file: its run, its updates, its id and a checksum.

The stamp is an entry of the model's metadata, so the file is still an ONNX model.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from distreplay.client.frozen_part import frozen_part

UNKNOWN = -1  # in the place of a policy's id
_KEY = b"stamp"
_TEXT_BYTES = 32 + 1 + 20 + 1 + 20 + 1
_DIGEST_BYTES = 32
_VALUE_BYTES = _TEXT_BYTES + _DIGEST_BYTES
# In protobuf's encoding: an entry of ModelProto.metadata_props with its key, and the head of its value.
_HEAD = bytes([0x72, 4 + len(_KEY) + _VALUE_BYTES, 0x0A, len(_KEY), *_KEY, 0x12, _VALUE_BYTES])
_STAMP_BYTES = len(_HEAD) + _VALUE_BYTES


@dataclass(frozen=True)
class StampedPolicy:
    run: str
    updates: int
    id: int  # of these very weights
    model: bytes

    @property
    def frozen(self) -> memoryview:
        """The first bytes of its file, which training leaves as they are. Empty if it has no frozen weights."""
        return frozen_part(self.model)

    @cached_property
    def frozen_name(self) -> str | None:
        return hashlib.sha256(self.frozen).hexdigest() if self.frozen else None

    def to_file(self) -> bytes:
        content = self.model + _HEAD + f"{self.run:<32} {self.updates:<20} {self.id:<20} ".encode()
        return content + _digest(content)

    @classmethod
    def from_file(cls, file: bytes) -> Self | None:
        """Returns None if the file has no stamp, or is not as it was stamped."""
        if _digest(memoryview(file)[:-_DIGEST_BYTES]) != file[-_DIGEST_BYTES:]:
            return None
        run, updates, policy_id = file[-_VALUE_BYTES:-_DIGEST_BYTES].decode().split()
        return cls(run, int(updates), int(policy_id), file[:-_STAMP_BYTES])


def looks_stamped(file: bytes) -> bool:
    return file[-_STAMP_BYTES:].startswith(_HEAD)


def _digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_BYTES].encode()
