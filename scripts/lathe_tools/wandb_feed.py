"""The helper of the `wandb` logger. Standard input holds a line of settings, then a line of JSON for each step."""

import json
import secrets
import shutil
import sys
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .owner import BusyError, owning

DEFAULT_PROJECT = "lathe"


def stored_id(folder: Path) -> str:
    """Kept with the run, so that every launch feeds the same W&B run."""
    file = folder / "run-id"
    if not file.exists() or not file.read_text():
        file.write_text(secrets.token_hex(8))
    return file.read_text()


def feed(settings: dict[str, Any], folder: Path) -> None:
    import wandb

    # What the user has told W&B, through its variables or commands such as `wandb offline`. An argument of init would
    # outrank that, so Lathe's defaults only fill the gaps.
    users = wandb.setup().settings
    mode: Any = users.mode if settings["mode"] == "auto" else settings["mode"]
    project = (users.project or DEFAULT_PROJECT) if settings["project"] == DEFAULT_PROJECT else settings["project"]
    offline = mode in ("offline", "dryrun")
    if offline:
        # An offline run cannot be resumed, so it is built again from the history that Lathe sends first.
        for earlier in folder.glob("offline-run-*"):
            shutil.rmtree(earlier)
    run = wandb.init(
        dir=folder.parent,
        id=stored_id(folder),
        project=project,
        entity=settings["entity"] or None,
        name=settings["name"] or users.run_name or folder.parent.name,
        group=settings["group"] or None,
        config=tomllib.loads((folder.parent / "experiment.toml").read_text(encoding="utf-8")),
        mode=mode,
        resume=None if offline else "allow",
        settings=wandb.Settings(silent=True, console="off", disable_git=True, save_code=False),
    )
    # The server keeps the steps that it has, and refuses them a second time.
    next_step = run.step
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):
            break
        metrics = json.loads(line)
        step = metrics.pop("step")
        if step >= next_step:
            run.log(metrics, step=step, commit=True)
    run.finish()


def wait_to_own(folder: Path, stack: ExitStack) -> None:
    """The helper of a launch that was killed may still be writing."""
    while True:
        try:
            stack.enter_context(owning(folder))
            return
        except BusyError:
            time.sleep(0.1)


def main() -> int:
    try:
        settings = json.loads(sys.stdin.buffer.readline())
        folder = Path(settings["directory"]) / "wandb"
        folder.mkdir(exist_ok=True)
        with ExitStack() as stack:
            wait_to_own(folder, stack)
            feed(settings, folder)
    except Exception as error:
        print(f"lathe-wandb: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0
