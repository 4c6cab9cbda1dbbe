"""How a log was read, in words: for `check`, and beside every verdict."""

from typing import Any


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
    if stages := summary["stages"]:
        people = "{episodes:,}: {terminated:,} finished, {truncated:,} left".format_map(summary)
        lines[2:5] = [("People", people), ("Stages", ", then ".join(stages))]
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
    lines += premises(summary)
    lines += [("Assumed", text) for text in minor_assumptions(summary)]
    return [(title, text) for title, text in lines if text]


def premises(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """What decides the answer before any estimate does, as headed lines."""
    reward, weight = (summary["columns"].get(role, ("",))[0] for role in ("reward", "weight"))
    better = f"Higher '{reward}' is taken as better. --minimise reverses that."
    if summary["minimise"]:
        better = f"Lower '{reward}' is better, so a positive gain is a fall in it."
    lines = [("Better", better), ("Endings", _endings(summary)), ("Left out", _left_out(summary))]
    lines.append(("Weights", f"Each counts by its '{weight}'." * bool(weight)))
    return [(title, text) for title, text in lines if text]


def minor_assumptions(summary: dict[str, Any]) -> list[str]:
    """Those that `premises` does not state."""
    stated = " ".join(text for _, text in premises(summary))
    return [text for text in summary["assumptions"] if text not in stated]


def _endings(summary: dict[str, Any]) -> str:
    episodes, ended, cut = (summary[key] for key in ("episodes", "terminated", "truncated"))
    if stages := summary["stages"]:
        text = f"{ended:,} of {episodes:,} people went through {', then '.join(stages)}."
        return text + f" What the {cut:,} who left would have had is estimated." * bool(cut)
    if ended == episodes == summary["transitions"]:
        return ""
    parts = [f"{ended:,} episodes terminated, with nothing more to earn."] * bool(ended)
    parts += [f"{cut:,} were cut short, and the rest of their returns is estimated."] * bool(cut)
    return " ".join([*parts, summary["endings"]] if episodes > 1 else [summary["endings"]]).strip()


def _left_out(summary: dict[str, Any]) -> str:
    explained = "as if the named columns and actions explain which"
    texts = {
        "dropped_rows": "Rows that were dropped for lack of a next state: {:,}.",
        "weightless_rows": "Rows with a weight of 0: {:,}.",
        "missing_rewards": f"Missing rewards ({{:,}}) are modelled, {explained} are missing.",
        "censored": f"Episodes that break off ({{:,}}) are modelled, {explained} do.",
    }
    parts = [text.format(summary[key]) for key, text in texts.items() if summary[key]]
    no_one = ["No one."] * (not (summary["dropped_rows"] or summary["weightless_rows"]))
    return " ".join([*no_one, *parts, summary["filled"]]).strip()
