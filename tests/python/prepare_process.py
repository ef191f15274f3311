"""Runs `lathe prepare` in a process that signals itself at a chosen file operation, so no test depends on timing."""

import multiprocessing
import os
import signal
import sys

from lathe_tools.prepare import build, cli, lines, shuffle

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["lathe_tools.prepare.cli", "pandas"])  # Arrow imports pandas where it finds it


def _run(arguments, out, signal_number, at, operations):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    lines.BLOCK_BYTES = 8000
    shuffle.MEMORY_BYTES = 20_000
    build.CHECKPOINT_SECONDS = 3600
    os.fsync = lambda descriptor: None  # a kill leaves the page cache whole
    save_when_due, calls = build.Build._save_when_due, iter(range(10**9))

    def save_now_and_then(self, stop):
        if next(calls) % 7 == 3:
            self._saved_at -= build.CHECKPOINT_SECONDS
        save_when_due(self, stop)

    def watch(event, details):
        if event in ("open", "os.rename", "os.remove", "os.rmdir") and str(details[0]).startswith(out):
            operations.value += 1
            if operations.value == at:
                os.kill(os.getpid(), signal_number)

    build.Build._save_when_due = save_now_and_then
    sys.addaudithook(watch)
    sys.exit(cli.main([*arguments, "--out", out]))


def start(arguments, out, signal_number=0, at=0):
    operations = PROCESSES.RawValue("q", 0)
    process = PROCESSES.Process(target=_run, args=(list(map(str, arguments)), str(out), signal_number, at, operations))
    process.start()
    return process, operations


def run(arguments, out, signal_number=0, at=0):
    """The exit status, and the count of file operations in `out`."""
    process, operations = start(arguments, out, signal_number, at)
    process.join()
    return process.exitcode, operations.value
