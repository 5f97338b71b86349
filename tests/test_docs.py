"""The manual's code runs and does what its page says, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import absent_nnx
import pytest
from harness import make_mesh, run_python

import jaxreduce as jr

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
INSPECTING = ROOT / "docs/guides/inspecting.md"
BENCHMARKS = ROOT / "docs/reference/benchmarks.md"
RATIO = r"\d+\.\d+x"
PAGES = [README, *sorted(ROOT.glob("docs/*/*.md"))]
SETTINGS = {  # the manual is written for four devices, and for JAX's defaults
    "jax_num_cpu_devices": 4,
    "jax_enable_x64": False,
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def sections(page):
    """The text below each heading, by its anchor."""
    _, *parts = re.split(r"^#+ (.*)", page.read_text(), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


def rows(text):
    """Each row of the text's tables, with the header of its table."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        lines = [line.replace("`", "").split("|")[1:-1] for line in table.splitlines()]
        header, _, *body = [[cell.strip() for cell in line] for line in lines]
        yield from ((header, row) for row in body)


def output_of(page, folder, more="", **environment):
    make_mesh(i=4)
    script = folder / "step.py"
    script.write_text("\n".join([*blocks(page, "python"), more]))
    if "import nnx" in script.read_text():
        absent_nnx.skip_if_absent()
    first = "; ".join(f"jax.config.update{setting}" for setting in SETTINGS.items())
    return run_python(
        f"import runpy; runpy.run_path({str(script)!r})", first=first, **environment
    ).stdout


@pytest.mark.slow
def test_the_readme_takes_a_gradient_step_with_a_native_sum(tmp_path):
    check = "assert 'all-reduce(' not in step.lower(weights, batch).compile().as_text()"
    printed, tables = output_of(README, tmp_path, check).split("]", 1)
    weights = [float(number) for number in re.findall(r"[\d.]+", printed)]
    assert weights == pytest.approx([0.02] * 32)
    assert re.search(r"psum +float32\[32\] +1 x \d+ +native", tables)
    assert "agrees" in tables


@pytest.mark.slow
def test_explain_prints_what_the_manual_shows(tmp_path):
    output = output_of(INSPECTING, tmp_path, JAX_PLATFORMS="cpu")  # a GPU takes other algorithms
    assert output == "".join(blocks(INSPECTING, "text")[:2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page not in (README, INSPECTING)],
    ids=lambda page: page.name,
)
def test_the_code_runs_and_its_assertions_hold(page, tmp_path):
    output_of(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in sections(target)
    for path in re.findall(r"`((?:cpp|ffi|tests|benchmarks|examples)/[\w/.]+)`", page.read_text()):
        assert (ROOT / path).exists()


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\((docs/.*?\.md)\)", README.read_text())) == {
        page.relative_to(ROOT).as_posix() for page in PAGES[1:]
    }


def test_each_ratio_in_the_readme_is_the_cell_that_it_links_to():
    """As in [1.50x](docs/reference/benchmarks.md#section "first cell; second cell; Column")."""
    link = rf'\[({RATIO})\]\(docs/reference/benchmarks\.md#(\S+)\s+"([^"]+)"\)'
    text = " ".join(README.read_text().split())
    assert not re.findall(RATIO, re.sub(link, "", text)), "these ratios link to no cell"
    links = re.findall(link, text)
    assert links
    for ratio, anchor, title in links:
        *labels, column = title.split("; ")
        cells = [
            value
            for header, row in rows(sections(BENCHMARKS)[anchor])
            if [cell for cell in row if cell][: len(labels)] == labels
            for name, value in zip(header, row, strict=True)
            if name == column
        ]
        assert cells == [ratio], title


def test_the_reference_is_that_of_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs/reference/make_api.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run `make format`"
    listed = " ".join(generator["SECTIONS"].values()).split()
    assert sorted([*listed, "__version__"]) == sorted(jr.__all__)
