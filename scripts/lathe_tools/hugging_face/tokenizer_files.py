"""A run's tokenizer, as transformers loads one."""

import json
from typing import Any

from ..errors import warn
from ..prepare.marks import Marks
from ..prepare.tokenizer import special_token
from ..prepare.tokenizer_config import TokenizerConfig, read_config
from ..trained.run import StoredRun
from ..trained.text import RunText

# These take tokenizer.json as it is. The class of a model may put its own rules in place of the file's.
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def kept_settings(run: StoredRun, named: str | None) -> dict[str, bytes]:
    """The files beside the run's tokenizer, and those beside the one that --tokenizer names."""
    folder = run.directory / "tokenizer"
    return (read_config(named).files if named else {}) | (read_config(str(folder)).files if folder.is_dir() else {})


def tokenizer_files(
    run: StoredRun, text: RunText, kept: dict[str, bytes], objective: dict[str, Any] | None
) -> dict[str, bytes]:
    """The content of each file, by its name."""
    definition = text.definition()
    if definition.get("version") != "1.0":
        warn(f"the tokenizer has format {definition.get('version')}, which needs tokenizers 1.0 or later")
    if objective:
        definition |= {"padding": None, "truncation": None}
        config = _generic_config(run, {}, _marks_of_masked(run, definition, objective))
        return {"tokenizer.json": json_bytes(definition), "tokenizer_config.json": json_bytes(config)}
    if run.published and "tokenizer_config.json" in kept:
        return _as_published(text, definition, kept)
    return _as_trained(run, text, definition, kept)


def adding_bos(definition: dict[str, Any], bos: int | None) -> dict[str, Any]:
    """The tokenizer, made to add this id before a text and nothing else."""
    if bos is None:
        return definition | {"post_processor": None}
    name = _added(definition).get(bos, "bos")
    first, a, b = (
        {kind: {"id": piece, "type_id": 0}}
        for kind, piece in [("SpecialToken", name), ("Sequence", "A"), ("Sequence", "B")]
    )
    template = {"type": "TemplateProcessing", "single": [first, a], "pair": [first, a, first, b]}
    tokens = {name: {"id": name, "ids": [bos], "tokens": [name]}}
    return definition | {"post_processor": template | {"special_tokens": tokens}}


def _added(definition: dict[str, Any]) -> dict[int | None, str]:
    return {token["id"]: token["content"] for token in definition.get("added_tokens", [])}


def _as_published(text: RunText, definition: dict[str, Any], kept: dict[str, bytes]) -> dict[str, bytes]:
    """The imported files, unless training has begun to add a BOS that the tokenizer only named."""
    original = json.loads(kept["tokenizer_config.json"])
    config = dict(original)
    if config.pop("auto_map", None):  # it names code that the import did not take
        config["tokenizer_class"] = GENERIC_CLASSES[0]
    adds = Marks(text.tokenizer, TokenizerConfig("", {}), 0, None).id_of("bos", None)
    if adds != text.bos:
        definition = adding_bos(definition, text.bos)
        if "add_bos_token" in config:
            config["add_bos_token"] = text.bos is not None
    changed = {} if config == original else {"tokenizer_config.json": json_bytes(config)}
    return kept | changed | {"tokenizer.json": json_bytes(definition)}


def _as_trained(run: StoredRun, text: RunText, definition: dict[str, Any], kept: dict[str, bytes]) -> dict[str, bytes]:
    """The tokenizer's own settings, such as its chat template, with the BOS and EOS of the run's documents."""
    files = dict(kept)
    settings = json.loads(files.pop("special_tokens_map.json", b"{}")) | json.loads(
        files.get("tokenizer_config.json", b"{}")
    )
    for key in ("add_bos_token", "add_eos_token", "auto_map"):
        settings.pop(key, None)
    # lm-eval puts bos_token before an empty context, so it names what preceded the run's documents.
    added = _added(definition)
    config = _generic_config(run, settings, {"bos": added.get(text.first_token), "eos": added.get(text.eos)})
    if "generation_config.json" in files and not run.published:
        generation = json.loads(files["generation_config.json"]) | {"bos_token_id": run.bos}
        stops = generation.get("eos_token_id")
        if run.eos not in (stops if isinstance(stops, list) else [stops]):
            generation["eos_token_id"] = run.eos
        files["generation_config.json"] = json_bytes(generation)
    definition = adding_bos(definition, text.bos) | {"padding": None, "truncation": None}
    return files | {"tokenizer.json": json_bytes(definition), "tokenizer_config.json": json_bytes(config)}


def _generic_config(run: StoredRun, settings: dict[str, Any], marks: dict[str, str | None]) -> dict[str, Any]:
    return settings | {
        "tokenizer_class": GENERIC_CLASSES[0],
        "model_max_length": max(run.length, run.published.length if run.published else 0),
        "model_input_names": ["input_ids", "attention_mask"],
        **{f"{name}_token": content for name, content in marks.items() if content is not None},
    }


def _marks_of_masked(run: StoredRun, definition: dict[str, Any], objective: dict[str, Any]) -> dict[str, str | None]:
    tokens = definition.setdefault("added_tokens", [])
    if run.reads_bytes:  # no text has the byte 0, which is free to pad
        vocab = definition["model"]["vocab"]
        vocab["<pad>"] = vocab.pop(min(vocab, key=vocab.get))
        tokens.append(special_token("<pad>", 0))
    mask_id = objective.get("mask_id", -1)
    if not objective.get("mask_token") and mask_id in (-1, run.vocab):
        tokens.append(special_token("<lathe_mask>", mask_id := run.vocab))
    added = _added(definition)
    marks = {
        name: next((mark for mark in added.values() if mark.strip("[]<>").lower() == name), None)
        for name in ("pad", "cls", "sep", "unk")
    }
    mask = objective.get("mask_token") or added.get(mask_id)
    return marks | {"mask": mask, "pad": marks["pad"] or next(iter(added.values()), None)}
