"""What progress.json holds. Every work file only grows, so a checkpoint is their lengths and a place in the input."""

from dataclasses import dataclass, field
from typing import Any

from .flaws import Flaws

BUCKETS = 256


@dataclass
class Counts:
    tokens: int = 0
    documents: int = 0
    text_bytes: int | None = 0  # None once a document came as ids


@dataclass
class Spilled:
    """The buckets of a shuffle."""

    sizes: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    tokens: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    drained: int = 0


@dataclass
class Checkpoint:
    source: int = 0  # validation files first
    documents_in_source: int = 0
    training_documents: int = 0  # read so far from the training inputs, held out or not
    train: Counts = field(default_factory=Counts)
    val: Counts = field(default_factory=Counts)
    spilled: Spilled = field(default_factory=Spilled)
    flaws: Flaws = field(default_factory=dict)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Checkpoint":
        parts = {"train": Counts(**saved["train"]), "val": Counts(**saved["val"])}
        return Checkpoint(**{**saved, **parts, "spilled": Spilled(**saved["spilled"])})


@dataclass
class Progress:
    latest: Checkpoint = field(default_factory=Checkpoint)
    source_start: Checkpoint = field(default_factory=Checkpoint)  # where to go on once a faulty source is mended
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each source that was read, by its number

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Progress":
        latest, source_start = (Checkpoint.from_json(saved[name]) for name in ("latest", "source_start"))
        return Progress(latest, source_start, saved["fingerprints"])
