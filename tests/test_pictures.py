import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def draw():
    return SimpleNamespace(**runpy.run_path(str(DOCS / "pictures" / "draw.py")))


@pytest.fixture
def altered(tmp_path):
    """A copy of the measurements, with other fields in RMSNorm's."""

    def alter(**fields):
        shutil.copytree(DOCS / "benchmarks", tmp_path, dirs_exist_ok=True)
        path = tmp_path / "rms-norm.json"
        path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | fields))
        return tmp_path

    return alter


def test_the_pictures_show_the_committed_measurements(draw):
    stale = [name for name, svg in draw.pictures().items() if (DOCS / "pictures" / name).read_text("utf-8") != svg]
    assert not stale, "run make pictures"


def test_a_case_is_compared_with_its_fastest_peer_and_names_stay_text(draw, altered):
    times = {"lanewise": 4, "lanewise, constant": 1, "<slow>": 9, "a & b": 3, "copy": 2}
    rows = [
        {"M": 7, "N": 9, "contender": name, "microseconds": time, "error": None if name == "copy" else 0}
        for name, time in times.items()
    ]
    parts = list(ElementTree.fromstring(draw.speed(altered(results=rows, device='"größe"\0</text>'))))
    texts = [part.text for part in parts]
    _, bar, figure = parts[texts.index("7 × 9") :][:3]
    assert (bar.get("class"), figure.text) == ("orange", "0.75")
    assert "against <slow>, a & b" in texts and '"größe" </text>' in texts[2]


@pytest.mark.parametrize("fields", [{"version": 2}, {"format": "other"}])
def test_another_format_is_refused(draw, altered, fields):
    with pytest.raises(ValueError, match=r"rms-norm\.json must be lanewise-bench version 1"):
        draw.speed(altered(**fields))
