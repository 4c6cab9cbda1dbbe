"""The commands for logs, and the files that they write."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxoffpac.cli import main
from jaxoffpac.errors import InputError
from jaxoffpac.logs.policies.files import load_policy

MARKUP, FORMULA = '<script>alert("$x$")</script>', "=1+1"
COLUMNS = ["--state", "town", "age", "--action", "offer", "--reward", "profit", "--episode", "id"]


def run(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def improved(tmp_path_factory):
    """A log in words, where FORMULA pays in Zürich and waiting pays elsewhere."""
    folder, rng = tmp_path_factory.mktemp("improved"), np.random.default_rng(0)
    town, offer = rng.choice(["Zürich", MARKUP], 900), rng.choice(["wait", FORMULA], 900)
    profit = ((town == "Zürich") == (offer == FORMULA)) + rng.normal(0, 0.1, 900)
    rows = {"id": np.arange(900) // 3, "town": town, "age": 30, "offer": offer, "profit": profit}
    pd.DataFrame(rows).to_csv(folder / "log.csv", index=False)
    assert run("improve", folder / "log.csv", "--gamma", 1, "--out", folder / "run", *COLUMNS) == 0
    return folder


def test_the_policy_file_uses_the_logs_words_and_no_formula(improved):
    policy = pd.read_csv(improved / "run" / "policy.csv")
    assert list(policy) == ["town", "age", "action", "probability"]
    chosen = policy[policy.probability > 0.99]
    assert dict(zip(chosen.town, chosen.action, strict=True)) == {MARKUP: "wait", "Zürich": "'=1+1"}
    assert load_policy(improved / "run").probabilities(("Zürich", 30))[FORMULA] > 0.99


def test_the_page_is_self_contained_and_keeps_text_as_text(improved):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((improved / "run" / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [found["src"][:5] for tag, found in tags if tag == "img"] == ["data:"] * 2
    assert f"town={MARKUP}, age=30" in texts


@pytest.mark.parametrize("policy", ["run", "run/policy.csv"])
def test_evaluate_reads_what_improve_wrote(improved, tmp_path, policy, capsys):
    flags = "--policy", improved / policy, "--gamma", 1, "--out", tmp_path, *COLUMNS
    assert run("evaluate", improved / "log.csv", *flags) == 0
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert list(report)[:3] == ["value", "logged", "gain"]
    assert report["gain"]["estimate"] == pytest.approx(report["value"]["estimate"] / 2, abs=0.1)
    assert report["gain"]["low"] < report["gain"]["estimate"] < report["gain"]["high"]
    assert report["diagnostics"]["uncovered_share"] == pytest.approx(0)
    assert "the rows that taught a policy cannot test it" in capsys.readouterr().out


def test_predict_and_its_rule_for_unseen_states(improved, tmp_path, capsys):
    pd.DataFrame({"age": 30.0, "town": [MARKUP, "Oslo"]}).to_csv(tmp_path / "new.csv", index=False)
    assert run("predict", improved / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv") == 0
    found = pd.read_csv(tmp_path / "p.csv")
    assert list(found) == ["row", "action", "probability"]
    waiting = found[found.action == "wait"].set_index("row").probability
    assert waiting[0] > 0.99
    assert waiting[1] == pytest.approx((pd.read_csv(improved / "log.csv").offer == "wait").mean())
    assert "unseen state" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "earlier results"), (["--overwrite", "--reward", "town"], "'town' is the reward")],
)
def test_bad_input_exits_with_2_and_leaves_earlier_output(improved, flags, message, capsys):
    def files():
        return {path: path.read_bytes() for path in improved.rglob("*") if path.is_file()}

    before, out = files(), improved / "run"
    assert run("improve", improved / "log.csv", "--gamma", 1, "--out", out, *COLUMNS, *flags) == 2
    assert message in capsys.readouterr().err
    assert files() == before


def test_a_policy_with_pickled_arrays_is_refused(improved, tmp_path):
    manifest = (improved / "run" / "policy" / "manifest.json").read_bytes()
    (tmp_path / "manifest.json").write_bytes(manifest)
    np.savez(tmp_path / "parameters.npz", table=np.array([{}]), unseen=np.ones(2))
    with pytest.raises(InputError, match="damaged"):
        load_policy(tmp_path)


@pytest.mark.parametrize("name", ["log.csv", "log.tsv", "log.parquet"])
def test_collect_then_check(tmp_path, monkeypatch, name, capsys):
    monkeypatch.chdir(tmp_path)
    collect = "collect", "baird", "--episodes", 3, "--out", name
    assert (run(*collect), run("check", name)) == (0, 0)
    printed = capsys.readouterr().out
    assert "300 read, 0 dropped" in printed
    assert "3: 0 terminated, 3 truncated" in printed
    assert run(*collect) == 2
    assert list(Path().iterdir()) == [Path(name)]


def test_overwriting_never_deletes_an_input(improved, capsys):
    out = improved / "run"
    flags = "--policy", out / "policy.csv", "--gamma", 1, "--out", out, "--overwrite", *COLUMNS
    assert run("evaluate", improved / "log.csv", *flags) == 2
    assert "would delete" in capsys.readouterr().err
    for table in improved / "log.csv", out / "policy.csv":
        assert run("predict", out, improved / "log.csv", "--out", table, "--overwrite") == 2
        assert "would delete" in capsys.readouterr().err
