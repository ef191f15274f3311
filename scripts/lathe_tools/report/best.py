"""Picks each arm's best value of the --best-over key."""

from dataclasses import dataclass
from statistics import fmean

from .arms import Group
from .grouping import group_by
from .metrics import Metric


@dataclass
class Sweep:
    """One arm in one context, at each value of the key."""

    groups: list[Group]  # those that finished or diverged, by rising value
    positions: list[float] | None  # their values; None where the key is not a number
    best: Group

    @property
    def edge(self) -> str | None:
        """Which of the values tried the best one is, where a better one may lie beyond."""
        if self.positions is None or not self.best.values:
            return None
        if len(self.groups) == 1:
            return "only"
        return "lowest" if self.best is self.groups[0] else "highest" if self.best is self.groups[-1] else None


def find_sweeps(groups: list[Group], key: str, metric: Metric) -> list[Sweep]:
    return [_sweep(same, key, metric) for same in group_by(groups, lambda group: (group.context, group.arm)).values()]


def _sweep(groups: list[Group], key: str, metric: Metric) -> Sweep:
    tried = [group for group in groups if group.values or group.diverged]
    if not tried:
        return Sweep([], None, groups[0])
    # Labels may be multiples, so the true number comes from the settings.
    numbers = [(group.finished or group.diverged)[0].number(key) for group in tried]
    placed = [(number, group) for number, group in zip(numbers, tried, strict=True) if number is not None]
    if len(placed) < len(tried):
        return Sweep(tried, None, _best(tried, metric))
    placed.sort(key=lambda item: item[0])
    return Sweep([group for _, group in placed], [number for number, _ in placed], _best(tried, metric))


def _best(tried: list[Group], metric: Metric) -> Group:
    # A value that diverges on some seeds must not win on its survivors, nor an unfinished one on its lucky seeds.
    scored = [group for group in tried if group.values]
    eligible = [group for group in scored if not group.diverged] or scored
    if not eligible:
        return tried[0]
    shared = set.intersection(*(set(group.values) for group in eligible))
    return min(eligible, key=lambda group: metric.cost(fmean(group.values[seed] for seed in shared or group.values)))
