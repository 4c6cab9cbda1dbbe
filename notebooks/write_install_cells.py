"""Write the install cell of every notebook. Set `REPOSITORY`, then run this file.

Colab opens a notebook without its neighbours, so each needs its own copy of the address.
"""

from pathlib import Path

import nbformat

REPOSITORY = "PUT-THE-GIT-URL-HERE"

CELL = """\
import importlib.util

REPOSITORY = "{repository}"  # Written by notebooks/write_install_cells.py.

if importlib.util.find_spec("jaxoffpac") is None:
    if "://" not in REPOSITORY:
        raise RuntimeError(
            "jaxoffpac is not installed, and REPOSITORY above is still a placeholder. "
            "Set it to the URL that you would give to git clone, and run this cell again."
        )
    %pip install --quiet "jaxoffpac[icu-sepsis] @ git+{{REPOSITORY}}\""""

if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        (cell,) = (cell for cell in notebook.cells if cell.id == "install")
        cell.source = CELL.format(repository=REPOSITORY)
        nbformat.write(notebook, path)
