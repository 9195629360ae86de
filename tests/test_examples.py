"""The examples and every block of the README and the docs run; commands get a small budget."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import gin
import numpy as np
import pytest
import torch
from ase.calculators.emt import EMT
from ase.formula import Formula
from ase.io import read, write
from tblite.ase import TBLite

from funnel_bo.cli import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL_BUDGET = {
    "search": "--budget 150 --workers 1 --no-learn",
    "refine": "--max-isomers 3",
    "scan": "--budget 100",
    "fit": "--steps 3 --n-features 10 --no-wall",
    "sample": "--n-samples 8 --warmup 5 --chains 2",
    "tune": "-hp tune_hyperparameters.n_calls=1",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The files that the pages assume their reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "configs")])
    from toy_frames import rattled_copper

    Path("configs").symlink_to(ROOT / "configs")
    write("train.extxyz", frames := rattled_copper(20))
    write("start.xyz", frames[0])
    x = np.random.default_rng(0).dirichlet(np.ones(3), 40)
    np.savetxt("landings.csv", np.c_[x, np.sin(5 * x[:, 0])][:20], delimiter=",", header="a,b,c,energy", comments="")
    np.savetxt("table.csv", x[20:], delimiter=",", header="a,b,c", comments="")
    yield
    gin.clear_config()


def run_line(line, request):
    words = shlex.split(line.removeprefix("exec "), comments=True)
    if words[:1] == ["make"]:  # CI runs the tests through make, and the main job as a test
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[:2] == ["funnel-bo", "serve"]:  # it goes on until the page ends
        server = subprocess.Popen([sys.executable, "-m", "funnel_bo", *words[1:]])
        request.addfinalizer(lambda: (server.kill(), server.wait()))
    elif words:
        assert words[0] == "funnel-bo" and run([*words[1:], *SMALL_BUDGET.get(words[1], "").split()]) == 0, line


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=lambda path: path.name)
def test_page(page, users_folder, request):
    names = {}
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        if file := re.match(r"# (\w+\.(py|gin))\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for line in block.splitlines():
                run_line(line, request)
                gin.clear_config()
        else:
            assert language == "text"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"## {anchor.replace('-', ' ')}\n" in target.read_text().lower()


def test_the_troubleshooting_page_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("funnel_bo/**/*.py"))
    quoted = re.findall(r"^\| `([a-z]+(?: [a-z]+)+)`", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 8 and [text for text in quoted if text not in source] == []


@pytest.mark.parametrize(
    ("formula", "calculator", "energy"),
    [("Cu19Au19", EMT, 14.6450), ("Si16", lambda: TBLite(method="GFN1-xTB", verbosity=0), -784.2968)],
)
def test_a_published_structure_has_its_stated_energy(formula, calculator, energy):
    atoms = read(ROOT / "docs" / f"{formula}.xyz")
    atoms.calc = calculator()
    assert atoms.symbols.formula.count() == Formula(formula).count() and np.abs(atoms.get_forces()).max() < 1e-3
    assert atoms.get_potential_energy() == pytest.approx(energy, abs=5e-5)
