import base64
import dataclasses
import html
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd

import jaxoffpac as jo
from jaxoffpac.logs.inference.intervals import Interval
from jaxoffpac.logs.report.blocks import Grid, Paragraph, Section, curve

MARKUP = '<script>"$\\bad{$ & 日本\x01'


def test_a_section_reaches_the_page_the_terminal_and_the_json_as_text(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"action": rng.integers(2, size=200), "reward": rng.normal(size=200)})
    plot = curve(MARKUP, MARKUP, MARKUP, [0, 1], [Interval(0, -1, 1), Interval(1, 0, 2)], 0.5)
    blocks = Paragraph(MARKUP), Grid([[MARKUP] * 2], [MARKUP] * 2), plot
    report = dataclasses.replace(
        jo.evaluate(jo.read_log(rows, one_step=True), always=1),
        policy_in_words=f"If {MARKUP}:\n  wait",
        sections=(Section(MARKUP, "It pays.", blocks, {"extra": [1]}),),
    )
    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 8
    images = (base64.b64decode(each) for each in re.findall(r'base64,([^"]*)', page))
    texts = ["".join(ElementTree.fromstring(each).itertext()) for each in images]
    assert any(MARKUP[:-1] in text for text in texts)
    assert json.loads((tmp_path / "report.json").read_text("utf-8"))["extra"] == [1]
    assert "It pays." in repr(report)
    assert report.policy_in_words in repr(report)


def test_the_premises_stand_beside_the_verdict(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"episode": np.arange(400) // 2, "action": rng.integers(2, size=400)})
    rows = rows.assign(
        state=rows.index % 2, death=1.0 * (rng.random(400) < 0.3), w=rows.episode % 50
    )
    rows.loc[[11, 13], "death"] = np.nan
    log = jo.read_log(rows, reward="death", weight="w", missing_reward="at-random")
    for result in jo.evaluate(log, always=1, gamma=1), jo.compare(log, always=[0, 1], gamma=1):
        result.save(tmp_path / "out", overwrite=True)
        page = html.unescape((tmp_path / "out" / "report.html").read_text())
        for opening in page.partition("What to do next")[0], str(result).partition("Next:")[0]:
            assert "Higher 'death' is taken as better" in opening
            assert "were taken as terminated at their last row" in opening
            assert "Rows with a weight of 0: 8. Missing rewards (2) are modelled" in opening
