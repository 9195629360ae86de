import numpy as np
import pytest
from ase.build import bulk
from ase.cluster import Decahedron, Icosahedron
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from funnel_bo.structure import cna_fractions, cna_labels, ptm_fractions, ptm_labels, read_structures
from funnel_bo.structure.ptm import PTM_NAMES


def test_textbook_clusters():
    assert (75 * cna_fractions(Decahedron("Au", 2, 2, 1).positions)).round().tolist() == [5, 10, 0, 3, 57]
    assert (147 * cna_fractions(Icosahedron("Au", 4).positions)).round().tolist() == [0, 30, 1, 24, 92]
    assert (147 * ptm_fractions(Icosahedron("Au", 4).positions)).round().tolist() == [0, 30, 0, 1, 116]


@pytest.mark.parametrize(("element", "column"), [("Cu", 0), ("Mg", 1), ("Fe", 2)])
@pytest.mark.parametrize("repeat", [1, 3])
def test_periodic_crystals_have_no_surface(element, column, repeat):
    assert ptm_fractions(bulk(element).repeat(repeat))[column] == 1


@given(st.integers(0, 1000), st.floats(1e-10, 1e3))
def test_rotation_order_and_scale_do_not_matter(seed, scale):
    rng = np.random.default_rng(seed)
    positions = Decahedron("Au", 3, 2, 1).positions + rng.normal(0, 0.08, (146, 3))
    moved = scale * Rotation.random(rng=rng).apply(rng.permutation(positions))
    assert (ptm_fractions(moved) == ptm_fractions(positions)).all()
    assert (cna_fractions(moved) == cna_fractions(positions)).all()


@pytest.mark.parametrize("positions", [np.zeros((1, 3)), np.eye(3), np.zeros((20, 3)), np.arange(60.0).reshape(20, 3)])
def test_degenerate_structures_are_all_other(positions):
    assert ptm_fractions(positions)[-1] == cna_fractions(positions)[-1] == 1


@pytest.mark.parametrize("positions", [np.zeros((0, 3)), np.zeros((5, 2)), [[0, 0, np.nan]]])
def test_bad_positions_are_named(positions):
    with pytest.raises(ValueError, match="positions must"):
        ptm_fractions(positions)


def test_labels_agree_with_ovito(data):
    agreeing = []
    for frame in read_structures(data / "clusters/environments.extxyz"):
        labels, rmsd = ptm_labels(frame.positions)
        same = np.array(PTM_NAMES)[labels] == frame.arrays["ptm"]
        agreeing.extend(same)
        np.testing.assert_allclose(rmsd[same & (labels < 4)], frame.arrays["ptm_rmsd"][same & (labels < 4)], atol=1e-5)
        ours = np.array(["fcc", "hcp", "ico", "other", "other"])[cna_labels(frame.positions)]
        assert (ours == np.where(frame.arrays["cna"] == "bcc", "other", frame.arrays["cna"])).all()
    assert np.mean(agreeing) >= 0.99
