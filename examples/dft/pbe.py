"""A search with real DFT: PBE from PySCF (`pip install pyscf`). In this folder:

    funnel-bo search Si7 --potential pbe:PBE --param basis=lanl2dz --budget 20 --out silicon

Any ASE calculator takes its place. One that cannot converge should raise, as this one does.
"""

from ase.calculators.calculator import Calculator, SCFError
from ase.units import Bohr, Hartree
from pyscf import dft, gto


class PBE(Calculator):
    implemented_properties = ("energy", "forces")

    def __init__(self, basis="lanl2dz"):
        super().__init__(basis=basis)

    def calculate(self, *arguments, **named):
        super().calculate(*arguments, **named)
        atoms = self.atoms
        basis = self.parameters["basis"]
        molecule = gto.M(
            atom=list(zip(atoms.get_chemical_symbols(), atoms.positions, strict=True)),
            basis=basis,
            ecp=basis,
            charge=atoms.info.get("charge", 0),
            spin=atoms.info.get("spin", 1) - 1,  # PySCF counts unpaired electrons, not the multiplicity
            verbose=0,
        )
        solver = dft.KS(molecule, xc="pbe").density_fit()
        solver.grids.level = 2
        energy = solver.kernel()
        if not solver.converged:
            raise SCFError("the SCF did not converge")
        gradients = solver.nuc_grad_method()
        gradients.grid_response = True  # or the forces would not vanish where the energy is lowest
        self.results = {"energy": Hartree * energy, "forces": -Hartree / Bohr * gradients.kernel()}
