"""The output folder. progress.json marks it as unfinished, and manifest.json, written last, as finished."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import BadInput
from ..owner import CLAIMS
from .disk import write_atomically
from .progress import Progress
from .settings import FIRST_REVISION, REVISION, Settings
from .source import Source
from .token_file import TokenFile
from .tokenizer import Tokenizer
from .tokenizer_config import CONFIG_FILES, TokenizerConfig

FORMAT = 1
SPLITS = ("train", "val")

Manifest = dict[str, Any]


def revision_of(folder: Path) -> int:
    """The revision of the rules under which the folder was begun, or today's for a new one."""
    for name in ("manifest.json", "progress.json"):
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # Folder names the damage
            settings = FIRST_REVISION | json.loads((folder / name).read_bytes())["settings"]
            return min(int(settings["revision"]), REVISION)
    return REVISION


class Folder:
    def __init__(
        self,
        path: Path,
        settings: Settings,
        sources: Sequence[Source],
        tokenizer: Tokenizer | None,
        config: TokenizerConfig | None,
    ) -> None:
        self.path = path
        self.work = path / "partial"
        self._settings = settings
        self._sources = sources
        self._tokenizer = tokenizer
        self._manifest = path / "manifest.json"
        self._progress = path / "progress.json"
        self._copies = {"tokenizer.json": tokenizer.definition, **(config.files if config else {})} if tokenizer else {}

    def part(self, split: str) -> Path:
        return self.work / f"{split}.part"

    def finished(self) -> Manifest | None:
        """The manifest, where the folder already holds what is asked for."""
        if not self._manifest.exists():
            return None
        manifest = self._read_if_ours(self._manifest)
        for split in SPLITS:
            file, size = self._final(split), manifest["splits"][split]["tokens"] * manifest["bits"] // 8
            if not file.exists() or file.stat().st_size != size:
                raise BadInput(f"{file} should have {size} bytes, by its manifest. Prepare a new folder")
        return manifest

    def has_leftovers(self) -> bool:
        return self._progress.exists() or any(self.path.glob(CLAIMS))

    def begin(self) -> Progress:
        """Starts the work, or takes it up again."""
        if self._progress.exists():
            progress = Progress.from_json(self._read_if_ours(self._progress))
        else:
            self._refuse_strangers()
            progress = Progress()
            self.save(progress)
        self.work.mkdir(exist_ok=True)
        for split in SPLITS:
            if self._final(split).exists():  # killed just before the manifest
                self._final(split).replace(self.part(split))
        return progress

    def save(self, progress: Progress) -> None:
        saved = {"format": FORMAT, "settings": asdict(self._settings), **asdict(progress)}
        write_atomically(self._progress, json.dumps(saved).encode())

    def publish(self, files: dict[str, TokenFile], progress: Progress) -> Manifest:
        settings, tokenizer = self._settings, self._tokenizer
        manifest = {
            "format": FORMAT,
            "vocab": settings.vocab,
            "bits": settings.bits,
            "tokenizer": tokenizer and {"source": tokenizer.source, "sha256": tokenizer.sha256},
            "bos": settings.bos,
            "eos": settings.eos,
            "splits": {
                split: {"file": self._final(split).name, **asdict(file.counts), "sha256": file.digest.hexdigest()}
                for split, file in files.items()
            },
            "flaws": progress.latest.flaws,
            "settings": asdict(settings),
            "fingerprints": progress.fingerprints,
        }
        for name, content in self._copies.items():
            write_atomically(self.path / name, content)
        for split, file in files.items():
            file.path.replace(self._final(split))
        write_atomically(self._manifest, json.dumps(manifest, indent=2).encode() + b"\n")
        self.delete_work()
        return manifest

    def delete_work(self) -> None:
        if self._progress.exists():
            self.save(Progress())  # so that a kill from here on leaves no promise of data that is gone
            shutil.rmtree(self.work, ignore_errors=True)
            self._progress.unlink()

    def _final(self, split: str) -> Path:
        return self.path / f"{split}.bin"

    def _refuse_strangers(self) -> None:
        strangers = [path for path in (*map(self._final, SPLITS), self.work) if path.exists()]
        # A run would keep these as its tokenizer's.
        for name in ("tokenizer.json", *CONFIG_FILES) if self._tokenizer else ():
            if (self.path / name).exists() and (self.path / name).read_bytes() != self._copies.get(name):
                strangers.append(self.path / name)
        if strangers:
            raise BadInput(f"{strangers[0]} is in the way, and lathe prepare did not write it. Choose another --out")

    def _read_if_ours(self, path: Path) -> dict[str, Any]:
        """Refuses a record of other settings, or of inputs that have changed."""
        advice = "Choose another --out, or delete the folder"
        try:
            saved: dict[str, Any] = json.loads(path.read_bytes())
            version, settings, fingerprints = saved["format"], FIRST_REVISION | saved["settings"], saved["fingerprints"]
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is damaged, or lathe prepare did not write it. {advice}") from error
        if version != FORMAT:
            raise BadInput(f"{path} has format {version}, and this version knows {FORMAT}. {advice}")
        changes = [
            f"{_flag(name)} was {_shown(settings.get(name))}, and is now {_shown(value)}"
            for name, value in asdict(self._settings).items()
            if settings.get(name) != value
        ]
        if changes:
            raise BadInput(f"{self.path} was begun with other settings: {'; '.join(changes)}. {advice}")
        for number, fingerprint in fingerprints.items():
            source = self._sources[int(number)]
            if (way_back := source.content.change_since(fingerprint)) is not None:
                raise BadInput(f"{source.label} has changed since it was read into {self.path}. {way_back or advice}")
        return saved


def _flag(setting: str) -> str:
    return "INPUT" if setting == "inputs" else "--" + setting.replace("_", "-")


def _shown(value: object) -> str:
    return "not set" if value is None or value is False else "set" if value is True else str(value)
