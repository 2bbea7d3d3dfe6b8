"""The manual's Python samples run, and its links lead somewhere.

A sample that begins with an import stands alone, and any other continues the one before it on its page.
Without a GPU, samples run in the simulator, with "cpu" in place of "cuda".
"""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted(ROOT.glob("docs/*.md")),
]

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)")
GPU_LIBRARIES = {"cupy", "jax"}
OPTIONAL_LIBRARIES = {"transformers", *GPU_LIBRARIES}


@pytest.fixture(
    params=[pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("sm_90a", marks=pytest.mark.simulated)]
)
def chip(chip):
    """The samples show calls, which are the same on every chip."""
    return chip


def scripts(page):
    """A page's samples, joined into scripts in which each line has the number that it has on the page."""
    text, found = page.read_text(), {}
    for block in FENCED.finditer(text):
        if block[1] == "python":
            line = text.count("\n", 0, block.start(2))
            if not found or block[2].startswith(("import ", "from ")):
                found[name := f"{page.stem}-{line}"] = ""
            found[name] += "\n" * (line - found[name].count("\n")) + block[2]
    return [pytest.param(script, id=name) for name, script in found.items()]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("script", [script for page in PAGES for script in scripts(page)])
def test_samples_run(chip, script, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card
    imported = set(re.findall(r"^(?:import|from) (\w+)", script, re.MULTILINE))
    if chip.simulated and imported & GPU_LIBRARIES:
        pytest.skip("the sample's arrays exist only on a GPU")
    for library in imported & OPTIONAL_LIBRARIES:
        pytest.importorskip(library)
    file = tmp_path / "sample.py"  # the DSL reads a function's source from its file
    file.write_text(script.replace('"cuda"', '"cpu"') if chip.simulated else script)
    runpy.run_path(str(file), run_name="sample")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    broken = []
    for path, anchor in LINK.findall(prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    linked = {ROOT / path for path, _ in LINK.findall(prose(PAGES[0]))}
    assert set(PAGES[1:]) <= linked
