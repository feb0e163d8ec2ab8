import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest
from PIL import Image

from archspan.reports.compare import report
from archspan.reports.plots import COLORS, thinned
from tests.reports.folders import write_run

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture
def browser(tmp_path):
    """Opens a page, and returns its document as parsed and a picture of it."""
    if not (program := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")

    def visit(page):
        options = ["--headless", *QUIET.split(), "--disable-sync", *["--no-sandbox"] * (os.geteuid() == 0)]
        options += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1300,1000", "--dump-dom"]
        command = [program, *options, f"--screenshot={tmp_path / 'page.png'}", page.as_uri()]
        document = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout
        with Image.open(tmp_path / "page.png") as picture:
            return document, np.asarray(picture.convert("RGB"), dtype=int)

    return visit


def test_a_browser_draws_the_curves_and_shows_users_text_as_text(tmp_path, browser):
    names, error = ["$\\frac{a$ {{ 7 }}", "<img src=x>"], "</td><script>document.body.remove()</script>"
    for number, name in enumerate(names):
        columns = {"loss": [9 - number - step / 10 for step in range(40)], "step_time": [1.5 + number] * 40}
        write_run(tmp_path / "<b>runs" / name, "failed", error, {"<u>key": name}, **columns)
    report([tmp_path / "<b>runs"])
    document, pixels = browser(tmp_path / "<b>runs" / "report.html")

    cells = [unescape(cell) for cell in re.findall(r">([^<>]+)</t[dh]>", document)]
    assert {*names, error, "<u>key", "1.500", "2.500"} <= {*cells}
    assert not re.search(r"<(script|img|link|b|u)\b|(src|href)=\"[^#]|url\([^#]", document)
    assert document.count("<svg") == 2
    for color in COLORS[:2]:  # the legend's strokes are 22 pixels wide, and a curve about 500
        assert (abs(pixels - list(bytes.fromhex(color[1:]))).max(axis=2) < 60).any(axis=0).sum() > 400


def test_thinning_a_million_steps_keeps_every_spike():
    steps, values = np.arange(1.0, 10**6 + 1), np.random.default_rng(0).normal(2, 0.01, 10**6)
    spikes = {17: 9.0, 18: 0.5, 333_333: 2.2, 999_998: 7.0}
    values[[step - 1 for step in spikes]] = [*spikes.values()]
    kept = dict(zip(*thinned(steps, values), strict=True))
    assert len(kept) < 1000 and [*kept] == sorted(kept)
    assert spikes.items() <= kept.items() and {1, 10**6} <= kept.keys()


def test_a_long_run_gives_a_small_page_that_marks_a_lost_loss(tmp_path):
    losses = np.random.default_rng(0).normal(2, 0.1, 30_000).tolist()
    report([write_run(tmp_path / "run", loss=[*losses, None, 2])])
    page = (tmp_path / "run" / "report.html").read_text()
    assert len(page) < 50_000 and 'id="run-0-loss-lost"' in page
