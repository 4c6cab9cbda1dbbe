"""Every jitted program, with the branches that an accelerator takes, exported for CUDA and TPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from tests.accelerators import computed

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def found():
    command = [sys.executable, "-m", "tests.accelerators.workloads"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


def test_no_program_holds_what_an_accelerator_lacks_or_rounds(found):
    assert found["programs"] > 50
    assert not found["faults"]


def test_every_program_and_every_part_was_exported(found):
    assert not found["unexported"] + found["unused"], "Add a call that uses it to workloads.py."


def test_float64_is_only_ever_turned_on_together_with_the_cpu():
    """This covers what is not jitted, too."""
    files = *ROOT.glob("jaxoffpac/**/*.py"), *ROOT.glob("notebooks/*.ipynb")
    turned_on = re.compile(r"with .*enable_x64|@.*enable_x64|update\(.*enable_x64")
    assert [path.name for path in files if turned_on.search(path.read_text("utf-8"))] == ["host.py"]


def test_products_in_bfloat16_change_no_run(found):
    assert found["a plain product"] == 171 / 512
    for name, on_the_cpu in computed.outcomes().items():
        assert_allclose(found[name], on_the_cpu, rtol=1e-4, atol=1e-5, err_msg=name)
