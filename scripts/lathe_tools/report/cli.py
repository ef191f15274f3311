"""The command line of `lathe report`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .analysis import analyse
from .errors import BadInput
from .metrics import VALIDATION_LOSS, metric_named
from .output import HTML_PAGE, render, write
from .page import compose
from .runs import is_run
from .study import is_grid


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        out = _output_directory(options.out, options.directories)
        metric = metric_named(options.metric, options.maximize)
        analysis = analyse(options.directories, metric, options.baseline, options.best_over)
        page = compose(analysis)
        write(render(analysis, page), out)
    except (BadInput, OSError) as error:
        print(f"lathe report: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    for verdict in page.verdicts:
        print(f"{verdict.headline}\n  {verdict.detail}".rstrip())
    for caution in page.cautions:
        print(f"Caution: {caution}")
    print(f"Wrote {out / HTML_PAGE}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lathe report",
        description="Compares runs or grids, and writes an HTML page, Markdown, CSV, LaTeX tables and figures.",
    )
    add = parser.add_argument
    add("directories", metavar="DIR", type=Path, nargs="+", help="a run or a grid")
    add("--out", metavar="DIR", type=Path, help="where to write (default: DIR/report for one grid, else ./report)")
    add("--baseline", metavar="ARM", help="what the other arms are compared with, or AXIS=VALUE (default: the first)")
    add("--best-over", metavar="KEY", help="compare each arm at its own best value of this key, such as optimizer.lr")
    add("--metric", metavar="KEY", default=VALIDATION_LOSS, help="a number in metrics.jsonl (default: %(default)s)")
    add("--maximize", action="store_true", help="higher is better (assumed for accuracies and tokens_per_s)")
    return parser


def _output_directory(requested: Path | None, directories: list[Path]) -> Path:
    only_grid = len(directories) == 1 and is_grid(directories[0])
    out = requested or (directories[0] / "report" if only_grid else Path("report"))
    for path in (out, *out.parents):
        if path.exists() and not path.is_dir():
            raise BadInput(f"cannot write the report to {out}: {path} is not a directory")
    if is_run(out):
        raise BadInput(f"cannot write the report to {out}, which is a run; choose another place with --out")
    return out
