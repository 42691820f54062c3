"""The page in a real browser: Chromium or Chrome, from PATH."""

import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import qatkit
from qatkit import Format, Recipe, Rule
from tests.support import calibrated

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
NAME = """</code><img src=x onerror="alert(1)">{{7*7}}[a]'&amp;"""


def network():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    model.add_module(NAME, nn.Linear(16, 16))
    model.add_module("<b>skipped", nn.Linear(16, 4))
    return model


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_page_works_offline_and_shows_names_as_text(tmp_path):
    x, rules = torch.randn(64, 16), [Rule("</code>*", weight=Format(bits=2))]
    found = qatkit.report(calibrated(network(), x, rules=rules, skip="<b>*"), [x], tmp_path / "report.html")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER) as browser:
        page, requests, complaints = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(found.path.as_uri())

        assert page.locator("summary code").all_inner_texts() == [layer.name for layer in found.layers]
        assert found.layers[0].name == f"{NAME}:linear#0"
        assert page.locator("#floats td").all_inner_texts() == ["<b>skipped:linear#0", "left out by the recipe"]
        assert page.locator("img, script").count() == 0

        last = page.locator("details").last
        assert not last.locator("svg").first.is_visible()
        last.locator("summary").click()
        assert last.locator("svg path").first.bounding_box()["height"] > 40
        assert last.locator("svg").first.locator("line").count() == 2

        assert eval(f"dict({page.inner_text('#python')})", {"qatkit": qatkit}) == {"rules": list(found.rules)}
        (tmp_path / "recipe.toml").write_text(page.inner_text("#toml"), encoding="utf-8")
        assert Recipe.load(tmp_path / "recipe.toml") == Recipe(rules=found.rules)
        qatkit.prepare(network(), x, tmp_path / "recipe.toml")

        for width in (1200, 380):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (requests, complaints) == ([found.path.as_uri()], [])
