import os
import re
import runpy
from pathlib import Path

import pytest

import lanewise as lw
from lanewise import nv

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_examples(page, script):
    script.write_text("\n\n".join(blocks(page, "python")), "utf-8")
    assert any(isinstance(found, lw.Kernel) for found in runpy.run_path(str(script)).values())


@pytest.mark.parametrize("page", ["language.md", "tiles.md", "hopper.md", "blackwell.md", "amd.md", "tuning.md"])
def test_the_examples_run_and_their_own_assertions_hold(page, tmp_path):
    run_examples(DOCS / page, tmp_path / "examples.py")


def test_the_examples_of_linear_layers_run():
    names = {}
    exec("\n".join(blocks(DOCS / "linear.md", "python")), names)
    assert names["x"].shape == (2, 8, 128) and names["x"].isfinite().all()


def test_the_example_of_decoding_runs():
    names = {}
    exec("\n".join(blocks(DOCS / "decoding.md", "python")), names)
    assert names["tokens"][0, 1:4].any() and names["x"].isfinite().all()


def test_the_examples_of_training_run():
    names = {}
    with lw.simulate("sm_80"):
        exec("\n".join(blocks(DOCS / "training.md", "python")), names)
    assert names["out"].shape == (100, 2, 64) and names["model"].lm_head.weight.grad.any()


def test_the_examples_of_attention_run():
    names = {}
    exec("\n".join(blocks(DOCS / "attention.md", "python")), names)
    assert names["out"].shape == (1, 2, 300, 64)


@pytest.mark.parametrize("page", sorted(DOCS.glob("tutorials/[0-9]*.md")), ids=lambda page: page.name)
def test_a_tutorial_runs_and_prints_what_it_shows(page, tmp_path, capsys):
    run_examples(page, tmp_path / "tutorial.py")
    assert capsys.readouterr().out.replace(f"{tmp_path}{os.sep}", "") == "".join(blocks(page, "text"))


@pytest.mark.parametrize("page", sorted(DOCS.rglob("*.md")), ids=lambda page: page.name)
def test_the_names_that_a_page_mentions_exist(page):
    names = re.findall(r"\b(lw|nv)\.(\w+)", page.read_text("utf-8"))
    assert [name for module, name in names if not hasattr({"lw": lw, "nv": nv}[module], name)] == []


def test_the_manual_names_what_a_tile_can_do():
    manual = (DOCS / "tiles.md").read_text("utf-8")
    names = {name for name in vars(lw.Tile) if not name.startswith("_")} - {"arranged"}
    assert [name for name in names if not re.search(rf"\.{name}\b", manual)] == []


@pytest.mark.parametrize("page", sorted([*DOCS.rglob("*.md"), *DOCS.parent.glob("*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`(?!\])", "", page.read_text("utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readmes_kernel_has_the_race_that_it_shows(tmp_path):
    readme = DOCS.parent / "README.md"
    (script := tmp_path / "example.py").write_text(blocks(readme, "python")[-1], "utf-8")
    with pytest.raises(lw.HazardError) as raised:
        runpy.run_path(str(script))
    assert blocks(readme, "text")[0].strip() in str(raised.value).replace(f"{tmp_path}{os.sep}", "")
