"""Run one benchmark, from the root of a checkout: python -m benchmarks SUBJECT NAME [ARGUMENTS]"""

import ast
import os
import sys
from pathlib import Path


def scripts() -> dict[tuple[str, str], str]:
    """The first line of each benchmark's docstring, by its subject and name."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        text = path.read_text(encoding="utf-8")
        if '__name__ == "__main__"' in text and not path.stem.endswith("worker"):
            summary = ast.get_docstring(ast.parse(text)) or ""
            found[path.parent.name, path.stem] = summary.partition("\n")[0]
    return found


if __name__ == "__main__":
    known, chosen, arguments = scripts(), tuple(sys.argv[1:3]), sys.argv[3:]
    if chosen in known:
        module = ".".join(("benchmarks", *chosen))
        os.execv(sys.executable, [sys.executable, "-m", module, *arguments])
    print(__doc__, end="\n\n")
    for (subject, name), summary in known.items():
        print(f"{subject:8}{name:20}{summary}")
    raise SystemExit(2 if set(chosen) - {"-h", "--help"} else 0)
