import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from funnel_bo.cli.landings import read_landings

from witnesses import compositions, dense_posterior, landscape

X = compositions(30, 3).round(4)
Y = (landscape(X) - 1000).round(4)
CLEAN = "source,fcc,hcp,other,energy\n" + "".join(
    f"r{index},{a},{b},{c},{energy}\n" for index, ((a, b, c), energy) in enumerate(zip(X, Y, strict=True))
)
FORMS = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "# " + CLEAN.replace(",", "   "),
    "title and empty rows": "Lowest energy, by morphology\n,,,,\n" + CLEAN.replace("\nr7", "\n\n,,,,\nr7"),
    "capitals and units": CLEAN.replace("energy", " Energy (eV)").replace("source", "SOURCE"),
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "thousands": CLEAN.replace(",", ";").replace(";-1", ";-1,"),
    "a total": CLEAN + "Total,9,9,9,-41000\n",
    "remarks": CLEAN.replace("\n", ",checked\n"),
    "a remark of two lines": CLEAN.replace("\n", ",note\n", 1).replace("\nr3,", ',"checked,\ntwice"\nr3,'),
    "a named counter": "step,"
    + "".join(f"{100 * i or ''}{',' * bool(i)}{row}" for i, row in enumerate(CLEAN.splitlines(True))),
    "an unnamed counter": "".join(f"{i * i or 'wall'},{row}" for i, row in enumerate(CLEAN.splitlines(True))),
    "repeated header": CLEAN + CLEAN.partition("\n")[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_spreadsheets_file_reads_like_a_clean_one(form, tmp_path):
    (tmp_path / "a.csv").write_bytes(FORMS[form].encode())
    rows = read_landings(tmp_path / "a.csv", "energy", "source", None, "hellinger")
    assert (rows.descriptors == X).all() and (rows.energies == Y).all() and rows.dropped == 0


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["a,b,energy\n", "energy", "1", "2.5", "1,000", "-", "e", "%", "#", *',;\t\n" '])))
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_text("".join(pieces))
    try:
        assert np.isfinite(read_landings(path, "energy", "source", None, "hellinger").energies).all()
    except ValueError as error:
        assert "fuzz.csv" in str(error)


@pytest.mark.parametrize("policy", ["gibbon", "ei"])
def test_suggestions_from_the_simplex(command, policy):
    Path("a.csv").write_text(CLEAN + "bad,0.1,0.2,0.7,#N/A\nworse,,0.2,0.7,-1\n")
    status, out, error = command(f"suggest a.csv -q 8 --json --policy {policy} --figure posterior.png")
    record = json.loads(out)
    assert status == 0 and "dropped 2 of 32 rows" in error and "line 32, 33" in error
    points, mean, std = (np.array([row[key] for row in record["suggestions"]]) for key in ("descriptor", "mean", "std"))
    exact_mean, covariance = dense_posterior(X, Y, points, **record["hyperparameters"])
    np.testing.assert_allclose([mean, std], [exact_mean, np.sqrt(covariance.diagonal())], atol=1e-5)
    assert len(np.unique(points, axis=0)) == 8 and np.allclose(points.sum(1), 1)
    assert points[0, 0] > 0.8 and (mean - 6 * std < Y.min()).all()  # the landscape is lowest at fcc = 0.94
    assert Path("posterior.png").stat().st_size > 10_000


def test_candidates_by_name_with_given_hyperparameters_and_inert_output(command):
    Path("a.csv").write_text(CLEAN)
    Path("b.csv").write_text("Other;HCP;FCC;source\n30;40;30;high\n3;3;94;=cmd()\n")
    status, out, error = command("suggest a.csv -q 1 --candidates b.csv --noise 0.25 --length-scale 0.2 --out next.csv")
    (row,) = csv.DictReader(Path("next.csv").read_text().splitlines())
    assert status == 0 and "=cmd()" in out and "length scale 0.2," in error and "noise 0.25" in error
    assert (row["source"], float(row["fcc"])) == ("'=cmd()", 94)


def test_one_absurd_energy_does_not_set_the_scale(command):
    Path("a.csv").write_text(CLEAN + "blown,0.3,0.3,0.4,2e7\n")
    _, out, error = command("suggest a.csv -q 1 --json")
    assert "lowered 1 outlying" in error and json.loads(out)["hyperparameters"]["amplitude"] < 100


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b,E\n1,2,3\n", "", "no header with the columns energy"),
        ("a,b,energy\n", "", "no row"),
        ("a,b,energy\n1,2,\n", "", "see the column 'energy'"),
        ("a,b,energy\n1,x,3\n1,2,3\n", "", "line 2: 'x' in column 'b'"),
        ("a,b,energy\n1,2,3,5\n", "", "line 2: 4 values under 3"),
        ("a,a,energy\n1,2,3\n", "", "2 columns named 'a'"),
        ("a;b;energy\n1;2;-1,234\n", "", "decimal or thousands"),
        ("a,b,energy\n1,-2,3\n", "", "--metric euclidean"),
        (CLEAN.replace("r3,", '"r3,'), "", "line 5: a quotation mark"),
        (CLEAN.replace("r3,", '"r3,').replace("r9,", '"r9,'), "", "line 5: a quotation mark"),
        (CLEAN.replace("r29,", '"r29,'), "", "line 31: a quotation mark"),
        ("k,a,b,energy\n" + "".join(f"{k},{k * k % 7},{k % 3 + 1},1\n" for k in range(9)), "", "'k' rises in equal"),
        (CLEAN, "--constraint 'bcc <= 0.3'", "cannot read 'bcc'"),
        (CLEAN, "--constraint fcc", "needs <="),
        (CLEAN, "--constraint 'fcc >= 0.7' --constraint 'hcp >= 0.7'", "no composition satisfies"),
        (CLEAN, "--candidates a.csv", "every candidate is already measured"),
        (CLEAN, "--noise 0", "noise must be positive"),
        (CLEAN, "--out a.csv", "overwrite"),
    ],
)
def test_faults_are_named(command, text, options, message):
    Path("a.csv").write_text(text)
    status, _, error = command(f"suggest a.csv {options}")
    assert status == 2 and message in error


def suggested(command, options):
    status, out, error = command(f"suggest a.csv --json {options}")
    assert status == 0, error
    record = json.loads(out)
    return np.array([row["descriptor"] for row in record["suggestions"]]), record, error


@pytest.mark.parametrize("marker", ["-99999", "9999.99", "1e30", "0"])
def test_a_failure_marker_is_dropped_and_named(tmp_path, capsys, marker):
    (tmp_path / "a.csv").write_text(CLEAN.replace(",-1", ",-5") + f"lost,0.3,0.3,0.4,{marker}\n")
    rows = read_landings(tmp_path / "a.csv", "energy", "source", None, "hellinger")
    assert (rows.descriptors == X).all() and rows.dropped == 1 and "on line 32" in capsys.readouterr().err


def test_one_value_far_below_the_rest_stays_the_best_and_does_not_set_the_scale(command):
    Path("a.csv").write_text(CLEAN + "deep,0.3,0.3,0.4,-51234.5\n")
    _, record, error = suggested(command, "-q 1")
    assert "drew 1 outlying" in error and record["observations"] == 31 and record["hyperparameters"]["amplitude"] < 100


def test_measured_rows_are_offered_again_only_when_repeats_are_averaged(command):
    Path("a.csv").write_text("a,b,energy\n1,3,0\n1,3,4\n2,2,1\n3,1,5\n")
    Path("b.csv").write_text("a,b\n0.25,0.75\n0.5,0.5\n0.9,0.1\n")
    points, _, error = suggested(command, "-q 1 --candidates b.csv")
    assert points.tolist() == [[0.9, 0.1]] and "left out 2 of 3 candidates: already measured" in error
    _, record, _ = suggested(command, "-q 3 --candidates b.csv --repeats mean --noise 0.001")
    means = {row["source"]: row["mean"] for row in record["suggestions"]}
    assert (means["1"], means["2"]) == pytest.approx((2, 1), abs=1e-3)


@pytest.mark.parametrize("policy", ["gibbon", "ei"])
def test_a_best_landing_outside_the_constraints_is_not_the_one_to_beat(command, policy):
    Path("a.csv").write_text(CLEAN)
    points, record, _ = suggested(command, f"-q 1 --policy {policy} --constraint 'fcc <= 0.5'")
    assert record["suggestions"][0]["score"] > 0.01 and landscape(points[0]) - 1000 < Y[X[:, 0] <= 0.5].min()


def test_maximising_is_minimising_the_negative(command):
    Path("a.csv").write_text(CLEAN)
    low, lowest, _ = suggested(command, "-q 3")
    Path("a.csv").write_text(CLEAN.replace(",-1", ",1"))
    high, highest, _ = suggested(command, "-q 3 --maximize")
    assert (low == high).all() and lowest["suggestions"][0]["mean"] == -highest["suggestions"][0]["mean"] < 0


@pytest.mark.parametrize("table", ["", "--candidates b.csv"])
def test_suggestions_keep_to_bounds_and_constraints(command, table):
    Path("a.csv").write_text(CLEAN)
    Path("b.csv").write_text(
        "fcc,hcp,other\n" + "".join(f"{a},{b},{20 - a - b}\n" for a in range(21) for b in range(21 - a))
    )
    points, _, _ = suggested(command, f"-q 4 {table} --constraint '10% <= FCC <= 0.3' --constraint 'hcp = 2*fcc - 0.1'")
    fcc, hcp, _ = (points / points.sum(1, keepdims=True)).T
    assert len(set(fcc)) == 4 and (np.abs(fcc - 0.2) < 0.1 + 1e-9).all() and np.allclose(hcp, 2 * fcc - 0.1)
