"""The manual is true of the product, and its examples run."""

import importlib.metadata
import re
import runpy
from pathlib import Path

import pytest

import ritorno
from ritorno.compat.reference import api_page
from ritorno.config.reference import options_page

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def test_the_demo_learns_and_scores_a_part_of_the_dictionary(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    example, folder = ROOT / "examples/pronunciation", Path("runs/pronunciation")
    prepare = runpy.run_path(example / "prepare.py")
    words = prepare["read_dictionary"]()
    assert words["tomato"] == ["T AH M AA T OW", "T AH M EY T OW"]
    prepare["write"](folder, dict(list(words.items())[::25]))
    splits = [set((folder / f"{split}.letters").read_text().splitlines()) for split in ("train", "dev", "test")]
    assert sum(map(len, splits)) == len(set.union(*splits))

    assert "Warning" not in cli("train", example / "config.py", "++batch_size", 300)
    report = cli("forward", example / "config.py")
    phone_rate, word_rate = map(float, re.search(r"phone error rate (.*)%, word error rate (.*)%", report).groups())
    assert 0 < phone_rate < 70
    assert phone_rate < word_rate <= 100


@pytest.mark.parametrize("page", ["dims.md", "models.md", "losses.md", "scoring.md"])
def test_the_lessons_run_and_print_what_they_show(page, tmp_path, capsys):
    code, output = (
        re.findall(rf"```{kind}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
        for kind in ("python", "text")
    )
    (tmp_path / "example.py").write_text("".join(code))
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out == "".join(output)


def test_the_version_has_one_source():
    assert importlib.metadata.version("ritorno") == ritorno.__version__
