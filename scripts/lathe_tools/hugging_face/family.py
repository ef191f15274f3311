"""How one family of models is spelt on both sides."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadInput, warn

Array = NDArray[np.float32]
Shape = tuple[int, ...]
Settings = dict[str, Any]  # an experiment's tables, with model.vocab the rows of the embedding


@dataclass
class Link:
    """One of our tensors, and the tensors of theirs that it holds."""

    ours: str
    theirs: Mapping[str, Shape]
    outward: Callable[[Array], list[Array]] = lambda whole: [whole]
    inward: Callable[[list[Array]], Array] = lambda parts: parts[0]


class Config:
    """A config.json whose settings are checked as they are taken."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.values: dict[str, Any] = dict(json.loads(path.read_bytes()))
        except FileNotFoundError as error:
            raise BadInput(f"{path.parent} is no Hugging Face model: it has no {path.name}") from error
        except (ValueError, TypeError) as error:
            raise BadInput(f"{path} is no JSON object: {error}") from error

    def refusal(self, key: str, reason: str) -> BadInput:
        return BadInput(f"{self.path}: cannot take {key} = {json.dumps(self.values.get(key))}: {reason}")

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not int or value < 1:
            raise self.refusal(key, "it must be a positive whole number")
        return value

    def amount(self, key: str, default: float | None = None) -> float:
        value = default if self.values.get(key) is None else self.values[key]
        if value is None or type(value) not in (int, float) or not 0 <= value < float("inf"):
            raise self.refusal(key, "it must be a number that is not negative")
        return float(value)

    def choice(self, key: str, *allowed: object) -> Any:
        """The first is what an absent key or null means."""
        value = allowed[0] if self.values.get(key) is None else self.values[key]
        if value not in allowed:
            raise self.refusal(key, f"Lathe has only {' or '.join(json.dumps(each) for each in allowed)}")
        return value

    def fill_in(self, defaults: Mapping[str, object], aliases: Mapping[str, str]) -> None:
        """What the model's class in transformers gives for absent keys, and the other names that it takes for keys."""
        renamed = {key: self.values[alias] for alias, key in aliases.items() if alias in self.values}
        self.values = {**defaults, **self.values, **renamed}

    def leave_behind(self, key: str) -> None:
        if self.values.get(key):
            warn(f"{key} = {self.values[key]} acts only in training, and is left behind")


def no_equal(setting: str, value: object, family: str) -> BadInput:
    return BadInput(f"{setting} = {json.dumps(value)} has no equal in transformers' {family}")
