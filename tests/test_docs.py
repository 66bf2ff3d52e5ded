"""The code in the README and the manual, and the references to the manual from outside it.

A page's Python blocks run in order, in one namespace. It starts with `torch`, `chunkwise` and what
the page's function in `doc_inputs.py` returns. A Rust block must be a quotation from code that
cargo runs, such as `crates/chunkwise/tests/manual.rs`. mkdocs checks the manual's own links.
"""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import chunkwise
import doc_inputs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    """Each block of code, behind as many empty lines as come before it in the page."""
    text = page.read_text()
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pages_with("python")
def test_python_blocks_run(device, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = getattr(doc_inputs, page.stem.lower().replace("-", "_"), dict)
    with ExitStack() as stack:
        patch = chunkwise.patch_transformers
        monkeypatch.setattr(chunkwise, "patch_transformers", lambda: stack.enter_context(patch()))
        stack.callback(doc_inputs.leave_group)
        stack.callback(chunkwise.set_batch_invariant, False)
        names = {"torch": torch, "chunkwise": chunkwise, **inputs()}
        for code in blocks(page, "python"):
            exec(compile(code, page, "exec"), names)
    assert not [name for name, x in names.items() if torch.is_tensor(x) and x.isnan().any()]


@pages_with("rust")
def test_rust_blocks_are_quoted_from_code_that_runs(page):
    def bare(code):
        return re.sub(r"//[/!]|\s", "", code)

    sources = [bare(path.read_text()) for path in ROOT.glob("crates/*/**/*.rs")]
    for code in blocks(page, "rust"):
        assert any(bare(code) in source for source in sources), code.strip()


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_site_lead_to_a_file_and_a_heading(name):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        target = ROOT / (path or name)
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], path


def test_the_pages_that_the_sources_name_exist():
    patterns = "crates/*/src/**/*.rs", "crates/*/kernels/**/*.cu*", "python/**/*.py"
    sources = [path.read_text() for pattern in patterns for path in ROOT.glob(pattern)]
    named = {page for source in sources for page in re.findall(r"docs/[\w/-]+\.md", source)}
    assert named and not {page for page in named if not (ROOT / page).is_file()}


def test_the_python_reference_has_every_public_name():
    text = (ROOT / "docs/reference/python.md").read_text()
    listed = re.findall(r"^::: chunkwise\.(\w+)$", text, re.MULTILINE)
    assert sorted(listed) == sorted(chunkwise.__all__)
