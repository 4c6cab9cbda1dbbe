"""What `check` and the reports say about a log."""

from typing import Any

import numpy as np

from jaxoffpac.logs.log import Log

MIN_COUNT = 10


def summarise(log: Log, min_count: int = MIN_COUNT) -> dict[str, Any]:
    """How the log was read and how well it covers its pairs, as JSON values."""
    lengths = np.bincount(log.episodes)
    states, actions = log.schema.shape
    observed = slice(None) if log.missing is None else ~log.missing
    summary = {
        **log.reading,
        "transitions": len(log),
        "episode_length": _spread(lengths),
        "reward": _spread(log.sign * log.rewards[observed]),
        "minimise": log.minimise,
        "states": states,
        "actions": actions,
        "features": len(log.schema.features),
        "categories": {labels.columns[0]: len(labels) for labels in log.schema.categories},
        "gaps": _gaps(log),
        "action_dimensions": 0 if actions else len(log.schema.actions.columns),
        "units": log.unit_kind,
    }
    if states and actions:
        counts = log.counts()
        supported = counts >= min_count
        summary["coverage"] = {
            "pairs_seen": int(np.count_nonzero(counts)),
            "min_count": min_count,
            "pairs_supported": int(supported.sum()),
            "supported_share": float(counts[supported].sum() / len(log)),
            "states_with_a_choice": int((supported.sum(1) > 1).sum()),
        }
    return summary


def describe(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """`summarise`'s result as headed lines."""
    spread = "{low:,.6g} to {high:,.6g}, mean {mean:,.6g}".format_map
    columns = (f"{role} = {', '.join(names)}" for role, names in summary["columns"].items())
    sizes = ("states", "features", "actions", "action_dimensions")
    lines = [
        ("Columns", "; ".join(columns)),
        ("Ignored", ", ".join(summary["ignored_columns"])),
        ("Rows", "{rows:,} read, {dropped_rows:,} dropped for lack of a next state"),
        ("Episodes", "{episodes:,}: {terminated:,} terminated, {truncated:,} truncated"),
        ("Lengths", spread(summary["episode_length"])),
        ("Rewards", spread(summary["reward"])),
        ("Size", ", ".join(f"{s.replace('_', ' ')} {summary[s]:,}" for s in sizes if summary[s])),
    ]
    lines[2:4] = [(title, text.format_map(summary)) for title, text in lines[2:4]]
    if summary["terminated"] == summary["episodes"] == summary["rows"]:
        lines[2:5] = [("Rows", f"{summary['rows']:,}, each a decision of its own")]
    for title in ("Categories", "Gaps"):
        counts = summary.get(title.lower(), {})
        lines.append((title, ", ".join(f"{name} {count:,}" for name, count in counts.items())))
    if coverage := summary.get("coverage"):
        pairs = (
            "{pairs_seen:,} of {pairs:,} pairs occur; {pairs_supported:,} occur at least "
            "{min_count} times and hold {supported_share:.0%} of the rows"
        ).format(pairs=summary["states"] * summary["actions"], **coverage)
        choices = f"{coverage['states_with_a_choice']:,} states have two or more such actions"
        lines += [("Coverage", pairs), ("Choices", choices)]
    lines += [("Assumed", text) for text in summary["assumptions"]]
    return [(title, text) for title, text in lines if text]


def _gaps(log: Log) -> dict[str, int]:
    """The number of gaps in each feature that has some."""
    counts = () if log.states.features is None else np.isnan(log.states.features).sum(0)
    return {name: int(n) for name, n in zip(log.schema.features, counts, strict=False) if n}


def _spread(values: np.ndarray) -> dict[str, float]:
    return {"low": float(values.min()), "mean": float(values.mean()), "high": float(values.max())}
