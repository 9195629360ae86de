import io

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from scipy.spatial.transform import Rotation

from funnel_bo.rff import LocalRFFModel


def labelled(atoms, seed, size=0.08):
    atoms = atoms.copy()
    atoms.rattle(size, seed=seed)
    atoms.calc = EMT()
    results = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def alloy(n, seed):
    atoms = Atoms(["Cu"] * n, Icosahedron("Cu", 3, latticeconstant=3.85).positions[:n])
    atoms.numbers[np.random.default_rng(seed).permutation(n)[: n // 2]] = 79
    return labelled(atoms, seed)


def on_slab(seed, size=(3, 3, 2)):
    slab = fcc111("Pt", size, vacuum=8)
    slab.set_constraint(FixAtoms(range(len(slab))))
    return labelled(slab + Atoms("Cu2", slab.positions[-1] + [[1.4, 0.8, 2.0], [3.8, 0.8, 2.0]]), seed, 0.15)


@pytest.fixture(scope="module")
def model():
    return LocalRFFModel.fit([alloy(8 + seed, seed) for seed in range(16)], n_features=300)


@pytest.mark.parametrize("n", [1, 9, 30])  # the largest takes the path that lists near neighbours
def test_the_gradient_matches_finite_differences_and_autograd(model, n):
    atoms = alloy(n, 50)
    positions = torch.tensor(atoms.positions, requires_grad=True)
    gradient = model.energy_and_gradient(atoms)[1]
    torch.testing.assert_close(torch.autograd.grad(model(atoms, positions), positions)[0], gradient)
    steps = 1e-5 * torch.eye(3 * n, dtype=torch.float64).view(-1, n, 3)
    differences = (model(atoms, positions + steps) - model(atoms, positions - steps)) / 2e-5
    torch.testing.assert_close(differences.view(n, 3), gradient, atol=1e-6, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_moving_turning_mirroring_and_relabelling_change_nothing(model, seed):
    rng = np.random.default_rng(seed)
    atoms = alloy(13 + 9 * seed, 60)
    order = rng.permutation(len(atoms))
    turn = -Rotation.random(random_state=seed).as_matrix()
    other = Atoms(atoms.numbers[order], atoms.positions[order] @ turn + 5)
    energy, gradient = model.energy_and_gradient(atoms)
    torch.testing.assert_close(model.energy_and_gradient(other), (energy, gradient[order] @ torch.tensor(turn)))


def test_it_predicts_sizes_that_it_has_not_seen(model):
    atoms = alloy(26, 70)
    predicted = atoms.copy()
    predicted.calc = model.calculator()
    assert np.abs(predicted.get_forces() - atoms.get_forces()).mean() < 0.1 * np.abs(atoms.get_forces()).mean()
    assert predicted.get_potential_energy() == pytest.approx(atoms.get_potential_energy(), abs=0.5)


def test_a_posterior_that_took_one_frame_at_a_time_is_the_dense_solve():
    frames = [alloy(6 + seed % 3, seed) for seed in range(6)]
    model = LocalRFFModel.fit(frames[:2], n_features=20)
    for frame in frames[2:]:
        model.add_frames([frame])
    learner = model.learner
    design = []
    targets = []
    for frame, trust in zip(frames, learner.observations.trust, strict=True):
        bound = learner.features.on(frame)
        positions = torch.tensor(frame.positions)

        steps = 1e-5 * torch.eye(positions.numel(), dtype=torch.float64).view(-1, *positions.shape)
        here, ahead, behind = (torch.column_stack(bound.rows(positions + s)) for s in (0 * steps[:1], steps, -steps))
        rows = torch.cat([here, (ahead - behind) / 2e-5])
        counts = torch.zeros(len(rows), 2, dtype=torch.float64)
        counts[0] = bound.composition[:2]
        design.append(trust * torch.cat([rows[:, :-1], counts], 1))
        targets.append(
            trust * (torch.tensor([frame.get_potential_energy(), *-frame.get_forces().ravel()]) - rows[:, -1])
        )
    design = torch.cat(design) / learner.noise
    targets = torch.cat(targets) / learner.noise
    prior = torch.diag(torch.cat([1 / learner.fit.scales, torch.zeros(2)]))  # flat for the elements' own energies
    solved = np.linalg.lstsq(torch.cat([design, prior]), torch.cat([targets, torch.zeros(len(prior))]), rcond=None)[0]
    np.testing.assert_allclose(model.weights.detach(), solved[:-2], atol=1e-5)
    np.testing.assert_allclose(model.element_energies[:2], solved[-2:], atol=1e-4)


def test_a_cell_and_its_multiple_have_one_energy_for_each_atom():
    crystal = bulk("Cu", cubic=True)
    model = LocalRFFModel.fit([labelled(crystal, seed) for seed in range(8)], n_features=40)
    cell = labelled(crystal, 20)
    energy, gradient = model.energy_and_gradient(cell)
    larger = model.energy_and_gradient(cell.repeat((3, 2, 1)))
    torch.testing.assert_close(larger, (6 * energy, gradient.repeat(6, 1)))
    assert np.abs(gradient.numpy() + cell.get_forces()).max() < 0.05


def test_on_a_slab_only_the_moving_atoms_are_described():
    model = LocalRFFModel.fit([on_slab(seed) for seed in range(25)], n_features=40)
    atoms = on_slab(30)
    energy, gradient = model.energy_and_gradient(atoms)
    assert len(model.learner.features.on(atoms).layout.centres) == 2 and not gradient[:-2].any()
    assert energy.item() == pytest.approx(atoms.get_potential_energy(), abs=0.03)
    atoms.positions[-2:] += atoms.cell[0] / 3 - 2 * atoms.cell[1]
    torch.testing.assert_close(model.energy_and_gradient(atoms), (energy, gradient))
    del atoms.constraints
    with pytest.raises(ValueError, match="no FixAtoms"):
        model(atoms)


def test_a_constraint_does_not_change_a_free_clusters_energy(model):
    atoms = alloy(10, 80)
    energy = model(atoms)
    atoms.set_constraint(FixAtoms([0, 1]))
    assert model(atoms) == energy


def test_other_units_give_as_good_a_model():
    def in_other_units(atoms):
        scaled = Atoms(atoms.numbers, 0.1 * atoms.positions)
        results = {"energy": 1e-4 * atoms.get_potential_energy(), "forces": 1e-3 * atoms.get_forces()}
        scaled.calc = SinglePointCalculator(scaled, **results)
        return scaled

    model = LocalRFFModel.fit([in_other_units(alloy(13, seed)) for seed in range(10)], n_features=60)
    atoms = in_other_units(alloy(13, 90))
    error = model.energy_and_gradient(atoms)[1].numpy() + atoms.get_forces()
    assert np.abs(error).mean() < 0.1 * np.abs(atoms.get_forces()).mean()


def test_files_state_dicts_and_float32_keep_the_model(model, tmp_path):
    atoms = alloy(12, 100)
    stream = io.BytesIO()
    loaded = LocalRFFModel()
    model.save(tmp_path / "model.zip")
    torch.save(model.state_dict(), stream)
    loaded.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    for other in (loaded, LocalRFFModel.load(tmp_path / "model.zip")):
        assert other(atoms) == model(atoms) and other.variance(atoms) == model.variance(atoms)
    assert loaded.float()(atoms).item() == pytest.approx(model(atoms).item(), abs=1e-3)


def test_the_weights_are_a_parameter_of_its_potential(model):
    atoms = alloy(7, 110)
    potential = model.potential(atoms)
    (weights,) = potential.parameters()
    (slopes,) = torch.autograd.grad(potential(atoms.positions), weights)
    torch.testing.assert_close(slopes, model.learner.features.on(atoms).rows(torch.tensor(atoms.positions)[None])[0][0])


def test_uncertainty_grows_away_from_the_data(model):
    near = alloy(12, 4)
    assert model.variance(Atoms(near.numbers, near.positions * [1.5, 1, 0.8])) > 10 * model.variance(near)


def test_an_unknown_element_is_named(model):
    with pytest.raises(ValueError, match="knows Cu, Au, but the structure holds Ag"):
        model(Atoms("AgCu", [[0, 0, 0], [0, 0, 2.5]]))


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(model, tmp_path):
    atoms = alloy(30, 120)
    model.save(tmp_path / "model.zip")
    there = LocalRFFModel.load(tmp_path / "model.zip").to("cuda").add_frames([atoms])
    here = LocalRFFModel.load(tmp_path / "model.zip").add_frames([atoms])
    answers = [part.cpu() for part in there.energy_and_gradient(atoms)]
    torch.testing.assert_close(answers, list(here.energy_and_gradient(atoms)), atol=1e-5, rtol=0)
