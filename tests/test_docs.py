"""Every example in the manual runs, every link leads somewhere, and every name is listed."""

import importlib
import pkgutil
import re

import pytest

from sgl_otel._core import names
from sgl_otel._setup import ignored
from tests.support.docs import ROOT, examples
from tests.support.programs import python

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_a_pages_examples_run(page, tmp_path):
    for test, _ in examples(page):
        path, _, name = test.partition("::")
        assert not test or f"def {name}(" in (ROOT / path).read_text()
    program = tmp_path / "example.py"
    program.write_text("\n".join(source for test, source in examples(page) if not test))
    done = python(program, cwd=tmp_path, env={"SGL_OTEL_CACHE_DIR": tmp_path / "cache"})
    assert "may be incomplete" not in done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", path.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_no_message_or_page_names_a_variable_that_is_no_setting():
    files = [*ROOT.glob("sgl_otel/**/*.py"), *(ROOT / page for page in PAGES)]
    texts = (path.read_text() for path in files if path.name != "ignored.py")
    named = {name for text in texts for name in re.findall(r"SGL_OTEL_[A-Z]\w+", text)}
    assert named == set(ignored.OUR_VARIABLES)


def test_the_reference_lists_every_name_on_the_wire_and_every_variable():
    parts = [f"{names.__name__}.{part.name}" for part in pkgutil.iter_modules(names.__path__)]
    values = [v for m in (names, *map(importlib.import_module, parts)) for v in vars(m).values()]
    ours = {v for v in values if isinstance(v, str) and re.fullmatch(r"sgl\.[\w.]*\w", v)}
    for path in ROOT.glob("sgl_otel/**/*.py"):
        ours.update(re.findall(r'"((?:SGL_OTEL|SGLANG_GRAPH_DEBUG)\w*)"', path.read_text()))
    ours -= {ignored.PREFIX, *ignored._GUESSES}  # names that only get a warning
    reference = "".join(path.read_text() for path in ROOT.glob("docs/reference/*.md"))
    assert sorted(name for name in ours if f"`{name}`" not in reference) == []
