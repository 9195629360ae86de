"""What runs in a worker: its own instance of the potential."""

import pickle
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
from ase import Atoms

from funnel_bo.oracle.scratch import give_own_folders
from funnel_bo.potentials.adapt import as_potential
from funnel_bo.potentials.calculator import CalculatorPotential
from funnel_bo.potentials.calls import Ask, Call, answer


@dataclass(frozen=True)
class Job:
    """All that a worker needs besides its asks."""

    source: bytes  # the user's potential, pickled before its first use
    template: Atoms
    is_shared: bool  # other workers run beside it

    @staticmethod
    def of(source: Any, template: Atoms, is_shared: bool) -> "Job":
        try:
            return Job(cloudpickle.dumps(source), template, is_shared)
        except Exception as error:
            raise ValueError(
                f"the potential cannot be sent to workers ({error}); pass Factory('module:function') instead, "
                "so that each worker builds its own"
            ) from error


class Instance:
    def __init__(self, job: Job, scratch: Path) -> None:
        self.potential = as_potential(pickle.loads(job.source), job.template)
        if job.is_shared and isinstance(self.potential, CalculatorPotential):
            give_own_folders(self.potential.calculators, scratch)

    def answer(self, ask: Ask) -> Call:
        # An exception may not survive pickling; its text is in the call.
        return replace(answer(self.potential, [ask])[0], cause=None)

    def close(self) -> None:
        if isinstance(self.potential, CalculatorPotential):
            self.potential.close(owned=True)


def serve(connection: Connection) -> None:
    """Take a job, and say why it cannot be done, if so. Then answer each ask, until the connection closes."""
    try:
        instance = Instance(*connection.recv())
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}")
        return
    try:
        connection.send("")
        while True:
            connection.send(instance.answer(connection.recv()))
    except (EOFError, OSError):
        pass
    finally:
        instance.close()
