"""What the command does before and around any subcommand."""

import io
import pydoc
import subprocess
import sys

import pytest

import jaxoffpac as jo
from jaxoffpac.cli import main

INTERRUPT_AT_IMPORT = """
import os, runpy, signal, sys

def watch(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            raise ImportError("initialization failed") from error

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(watch)
runpy.run_module("jaxoffpac", run_name="__main__")
"""


def test_ctrl_c_while_libraries_load_gives_no_traceback():
    command = [sys.executable, "-c", INTERRUPT_AT_IMPORT, "train", "--help"]
    stopped = subprocess.run(command, capture_output=True, timeout=60)
    assert (stopped.returncode, stopped.stderr) == (130, b"")


def test_output_in_a_narrow_encoding_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "log.csv").write_text("state,action,reward,東\na,x,1,0\nb,y,0,0\n", "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["check", str(tmp_path / "log.csv"), "--state", "東"]) == 0
    assert rb"\u6771" in sys.stdout.buffer.getvalue()


def test_the_public_names_can_be_listed_and_looked_up():
    assert {"sweep", "problems", "oracles"} <= set(jo.__all__) <= set(dir(jo))
    assert all(getattr(jo, name).__name__.endswith(name) for name in jo.__all__)
    assert "Train every seed" in pydoc.render_doc(jo)
    with pytest.raises(AttributeError, match="swep"):
        _ = jo.swep
