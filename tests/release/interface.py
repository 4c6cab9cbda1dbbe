"""The public names, arguments and flags of whichever jaxoffpac is installed."""

import contextlib
import dataclasses
import inspect
import io
import json
import re

import jaxoffpac as jo
from jaxoffpac.cli import COMMANDS, main

ALGORITHMS = "dr-offpac ac-dc paper off-pac ace two-timescale decoupled reinforce"


def names(returned):
    """Each public name, with its arguments in order. `returned` has results of public calls."""
    found = {}

    def visit(path, thing, depth=0):
        found[path] = _arguments(thing)
        if inspect.ismodule(thing):
            for name in thing.__all__:
                visit(f"{path}.{name}", getattr(thing, name))
        elif inspect.isclass(thing) and not depth:
            for name in _members(thing):
                visit(f"{path}.{name}", getattr(thing, name, None), 1)

    visit("jo", jo)
    for title, thing in returned.items():
        for name in _members(type(thing)):
            visit(f"{title}.{name}", getattr(type(thing), name, None), 1)
    return found


def documented(names, checkout):
    """Those of `names` whose every part stands in the code of a checkout's manual or notebooks."""
    pages = checkout / "README.md", *checkout.glob("docs/*.md")
    texts = [page.read_text(encoding="utf-8") for page in pages]
    for path in checkout.glob("notebooks/*.ipynb"):
        for cell in json.loads(path.read_bytes())["cells"]:
            fence = "```" * (cell["cell_type"] == "code")
            texts.append(fence + "".join(cell["source"]) + fence)
    code = (span for text in texts for span in re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = set(re.findall(r"\w+", " ".join(code)))
    return {name: each for name, each in names.items() if words.issuperset(name.split(".")[1:])}


def flags():
    """Each command's flags."""
    commands = [[name] for name in COMMANDS]
    commands += [["train", "--algorithm", name] for name in ALGORITHMS.split()]
    found = {}
    for command in commands:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([*command, "--help"])
        listed = re.findall(r"(?:^\W |, )(--[a-z][a-z-]*)", text.getvalue(), re.MULTILINE)
        found[" ".join(command)] = sorted(set(listed))
    return found


def _members(kind):
    own = (vars(base) for base in kind.__mro__ if base.__module__.startswith("jaxoffpac"))
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    every = {name for members in own for name in members} | {field.name for field in fields}
    return sorted(name for name in every if not name.startswith("_"))


def _arguments(thing):
    """`name`, `name=` if it has a default, and `*name` if it must be given by keyword."""
    if not (inspect.isroutine(thing) or dataclasses.is_dataclass(thing)) or not callable(thing):
        return []
    return [
        "*" * (each.kind >= each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in inspect.signature(thing).parameters.values()
    ]
