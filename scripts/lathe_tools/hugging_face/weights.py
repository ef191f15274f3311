"""The tensors of a Hugging Face folder."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import BadInput, warn
from .family import Array, Config, Link, Shape

# Masks and tables that older files carry, and that follow from the settings.
DERIVED = re.compile(r"(.*\.)?(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
HEAD = "lm_head.weight"
FLOATS = ("F64", "F32", "F16", "BF16")


class Weights:
    def __init__(self, folder: Path, files: list[str], base_model: str) -> None:
        """`base_model` is the prefix that the names lack where a model was saved without its head."""
        self._folder, self._base_model = folder, base_model
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file and its name there, by key
        for path in (folder / name for name in files):
            try:
                with safe_open(path, "numpy") as file:
                    self._places |= {self._key(name): (path, name) for name in list(file.keys())}
            except (SafetensorError, OSError) as error:
                raise BadInput(f"cannot read {path}: {error}") from error

    def __contains__(self, name: object) -> bool:
        return self._key(str(name)) in self._places

    def tie_head_to(self, embedding: str) -> bool:
        """As transformers does: either tensor stands for both, and two that differ stay apart."""
        if HEAD in self and embedding in self and not np.array_equal(self._read(HEAD), self._read(embedding)):
            warn(f"{HEAD} is not the embedding, as tie_word_embeddings says, so the two are kept apart")
            return False
        if HEAD in self:
            self._places.setdefault(self._key(embedding), self._places.pop(HEAD))
        return True

    def translated(self, links: Iterable[Link]) -> dict[str, Array]:
        ours, left = {}, set(self._places)
        for link in links:
            ours[link.ours] = np.ascontiguousarray(link.inward([self._read(*part) for part in link.theirs.items()]))
            left -= set(map(self._key, link.theirs))
        if unused := sorted(self._places[key][1] for key in left if not DERIVED.fullmatch(key)):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            warn(f"config.json has no place for {', '.join(unused[:3])}{more}, which transformers leaves out too")
        return ours

    def _key(self, name: str) -> str:
        """The same for all spellings that transformers takes."""
        return name.removeprefix(self._base_model).replace(".block_sparse_moe.", ".mlp.")

    def _read(self, name: str, shape: Shape | None = None) -> Array:
        if name not in self:
            raise BadInput(f"{self._folder} lacks the tensor {name}")
        path, stored = self._places[self._key(name)]
        with safe_open(path, "numpy") as file:
            kind, found = file.get_slice(stored).get_dtype(), file.get_slice(stored).get_shape()
            if kind not in FLOATS or shape not in (None, tuple(found)):
                raise BadInput(
                    f"{path}: cannot take the tensor {stored}, which is {kind}{found}; "
                    f"config.json needs {list(shape or found)} in {', '.join(FLOATS[:-1])} or {FLOATS[-1]}"
                )
            return np.asarray(file.get_tensor(stored), np.float32)


def entry_files(config: Config) -> list[str]:
    """The weights or their index, in the order in which transformers looks for them."""
    named = config.values.get("transformers_weights")
    if named is None:
        return ["model.safetensors", "model.safetensors.index.json"]
    if not _is_inside(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
        raise config.refusal("transformers_weights", "it must name safetensors within the folder")
    return [named]


def weight_files(folder: Path, config: Config) -> list[str]:
    entries = entry_files(config)
    entry = next((name for name in entries if (folder / name).exists()), None)
    if entry is None:
        raise BadInput(f"{folder} has no {entries[0]}; pickled weights are not read, so save them with transformers")
    if entry.endswith(".safetensors"):
        return [entry]
    try:
        shards = sorted(set(json.loads((folder / entry).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{folder / entry} is damaged: {error!r}") from error
    if not shards or not all(map(_is_inside, shards)):
        raise BadInput(f"{folder / entry} must name files within its folder")
    return shards


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
