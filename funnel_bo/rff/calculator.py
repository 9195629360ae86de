"""An energy model as an ASE calculator."""

from typing import Any

from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes


class RFFCalculator(Calculator):
    implemented_properties = ["energy", "free_energy", "forces"]  # noqa: RUF012 (ASE's convention)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._must_check_order = hasattr(model, "check_order")

    def calculate(self, atoms: Atoms | None = None, properties: Any = None, system_changes: Any = all_changes) -> None:
        super().calculate(atoms, properties, system_changes)
        if self._must_check_order:  # once: atoms keep their order along a trajectory
            self.model.check_order(self.atoms)
            self._must_check_order = False
        energy, gradient = self.model.energy_and_gradient(self.atoms)
        forces = -gradient.double().contiguous().cpu().numpy()
        self.results = {"energy": energy.item(), "free_energy": energy.item(), "forces": forces}
