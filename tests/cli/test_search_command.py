import json
from pathlib import Path

import pytest
from ase.cluster import Icosahedron

from funnel_bo.structure import read_structures

from clusters import LJ_MINIMA, true_energy


def test_the_main_job(command):
    status, out, _ = command("search 75")
    assert status == 0 and "-397.492331 (putative minimum)" in out
    assert true_energy(read_structures("75-best.extxyz")[0]) == pytest.approx(LJ_MINIMA[75], abs=1e-6)


def test_json_stands_alone_even_when_a_calculator_prints(command):
    Path("mine.py").write_text(
        "import os\nfrom ase.calculators.emt import EMT\n"
        "def build(word):\n    print(word)\n    os.write(1, b'from C')\n    return EMT()\n"
    )
    status, out, error = command("search Cu4 --potential mine:build --param word=hello --budget 200 --json")
    assert status == 0 and "hello" in error and "from C" in error
    assert {"energy", "evaluations", "charged", "relaxations", "seconds"} <= json.loads(out).keys()


def test_an_earlier_structure_is_not_overwritten(command):
    Path("5-best.extxyz").write_text("precious")
    assert json.loads(command("search 5 --budget 200 --json")[1])["structure"] == "5-best-2.extxyz"
    assert Path("5-best.extxyz").read_text() == "precious"


def test_resume_takes_the_stored_settings(command):
    line = "search 20 --potential morse --param rho=14 --json"
    command(f"{line} --seed 4 -q 3 --budget 400 --out run")
    resumed = json.loads(command(f"{line} --budget 900 --out run --resume")[1])
    unbroken = json.loads(command(f"{line} --seed 4 -q 3 --budget 900")[1])
    assert (resumed["energy"], resumed["charged"]) == (unbroken["energy"], unbroken["charged"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("search 1", "at least 2"),
        ("search -5", "at least 2"),
        ("search 2001", "at most 2,000"),
        ("search 13 --budget -1", "budget"),
        ("search 13 --budget many", "--budget"),
        ("search 13 --policy best", "unknown policy"),
        ("search 13 --potential tip4p", "unknown potential"),
        ("search 13 --potential nowhere:build", "cannot import"),
        ("search 13 --param rho=14", "no parameter 'rho'"),
        ("search 13 --potential gupta --param A=1", "--param xi="),
        ("search Fe13 --potential emt", "No EMT-potential for Fe"),
        ("describe missing.xyz", "no such file"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, line, message):
    status, out, error = command(line)
    assert (status, out) == (2, "") and message in error.splitlines()[-1]
    assert len([line for line in error.splitlines() if not line.startswith("Compiling")]) == 1


def test_describe(command):
    Icosahedron("Au", 3).write("ico.xyz")
    (frame,) = json.loads(command("describe ico.xyz --json")[1])["frames"]
    assert (frame["ptm"]["ico"], frame["cna"]["five_fold"]) == (1 / 55, 12 / 55)
    assert "0.218" in command("describe ico.xyz")[1]
