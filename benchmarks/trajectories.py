"""Labelled frames from molecular dynamics."""

from ase.calculators.singlepoint import SinglePointCalculator


def frames_of(dynamics, count, settling_steps, stride):
    atoms = dynamics.atoms
    dynamics.run(settling_steps)
    for _ in range(count):
        dynamics.run(stride)
        frame = atoms.copy()
        frame.calc = SinglePointCalculator(frame, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
        yield frame
