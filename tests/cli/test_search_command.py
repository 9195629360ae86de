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
    status, out, error = command("search Cu4 --potential mine:build --param word=hello --budget 40 --no-learn --json")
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
        ("search Au55", "needs a --potential"),
        ("search 38 --length-scale 2.5", "length_scale cannot be 2.5"),
        ("search 13 --call-timeout 0", "call_timeout must be positive"),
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


def test_a_run_on_a_calculator_always_has_a_folder(command):
    Path("Cu4-run").mkdir()
    status, out, _ = command("search Cu4 --potential emt --budget 9 --no-learn")
    assert status == 0 and "not converged" in out and "potential EMT" in out and "Cu4-run-2/best.extxyz" in out
    assert len(read_structures("Cu4-run-2/calls.extxyz")) == 9


SECRETIVE = """
from ase.calculators.emt import EMT
class Remote(EMT):
    def calculate(self, *arguments):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls % self.parameters.every == 0:
            raise OSError(f"no answer for {self.parameters.login}")
        super().calculate(*arguments)
def picky(login):
    raise KeyError(login)
"""


@pytest.mark.parametrize(
    "options",
    [
        "--potential secretive:Remote --param login=hunter2 --param every=3 --param api_key=7654321",
        "--potential secretive:Remote --param login=hunter2 --param every=1",
        "--potential secretive:picky --param login=hunter2",
        "--potential secretive:picky --param wrong=hunter2",
        "--potential emt --param hunter2",
        "--potential morse --param rho=hunter2",
    ],
)
def test_a_secret_is_neither_printed_nor_stored(command, options):
    Path("secretive.py").write_text(SECRETIVE)
    status, out, error = command(f"search Cu4 --budget 20 --no-learn {options}")
    stored = b"".join(path.read_bytes() for path in Path().glob("Cu4-run/*"))
    assert (status == 0) == (b"no answer for <login>" in stored) == ("every=3" in options)
    assert not any(secret in out.encode() + error.encode() + stored for secret in (b"hunter2", b"7654321"))
