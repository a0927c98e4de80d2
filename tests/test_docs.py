"""The manual is true of the product, and its examples run."""

import importlib.metadata
import re
from pathlib import Path

import pytest

import ritorno
from ritorno.compat.reference import api_page
from ritorno.config.reference import options_page

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == options_page(), "run `make docs`"


def test_the_api_page_is_current():
    assert (ROOT / "docs/api.md").read_text() == api_page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    for file, anchor in targets:
        path = page.parent / file if file else page
        assert path.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)$", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manuals_config_trains_and_forwards(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (config,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    Path("config.py").write_text(config)
    Path("text.txt").write_text("to be or not to be\nthat is the question\n")
    assert "Warning" not in cli("config.py")
    assert len(re.findall(r"^line-\d \d\.\d+$", cli("forward", "config.py"), re.MULTILINE)) == 2


def test_the_version_has_one_source():
    assert importlib.metadata.version("ritorno") == ritorno.__version__
