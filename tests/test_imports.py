"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "funnel_bo"
FACADE = PACKAGE / "search/__init__.py"  # lazily exports what `runs` holds
SHARED = {"_support", "__version__"}
GEOMETRY = {"structure", "potentials", "relax"}
MAY_IMPORT = {
    "_support": set(),
    "gp": set(),
    "acquisition": {"gp"},
    "surrogate": {"gp", "acquisition"},
    "coordination": {"gp", "acquisition", "surrogate"},
    "structure": set(),
    "potentials": {"structure"},
    "relax": {"structure", "potentials"},
    "rff": {"structure", "potentials", "system"},
    "hmc": {"structure", "potentials"},
    "system": {"structure"},
    "moves": {"structure", "system"},
    "oracle": GEOMETRY,
    "search": GEOMETRY | {"oracle", "coordination", "rff", "system", "moves"},
    "runs": GEOMETRY | {"oracle", "rff", "system", "moves", "search"},
    "stopping": set(),
    "tuning": {"stopping"},
}
ATOMISTIC = GEOMETRY | {"rff", "hmc", "system", "moves", "oracle", "search", "runs"}
ONLY_IN = {
    "gin": {"tuning"},
    "optuna": {"tuning"},
    "typer": set(),
    "rich": set(),
    "ase": ATOMISTIC,
    "numba": {"_support", "potentials"},
}


def imports_of(part):
    """Every dotted name that a part imports, inside functions too."""
    for file in set(PACKAGE.glob(f"{part}/**/*.py")) - {FACADE}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


@pytest.mark.parametrize("part", sorted({path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"cli"}))
def test_imports_point_one_way(part):
    names = list(imports_of(part))
    assert {name[1] for name in names if name[0] == "funnel_bo"} <= MAY_IMPORT[part] | SHARED | {part}
    assert not {name[0] for name in names if part not in ONLY_IN.get(name[0], {part})}


def test_no_modules_import_each_other_in_a_circle():
    files = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                graph[module] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)} & files.keys()
    # BoTorch calls FunnelModel with a batch of data and expects a batch of models, whose members are FunnelModels.
    graph["funnel_bo.surrogate.model"].remove("funnel_bo.surrogate.batch")
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from funnel_bo.cli import run; run(['search', '--help'])", "torch numpy numba"),
        ("from funnel_bo import Coordinator, FunnelModelBatch", "numba ase gin optuna matplotlib fastapi uvicorn"),
        ("from funnel_bo import RemoteCoordinator, Ticket", "torch scipy fastapi"),
        ("from funnel_bo.potentials import Potential, as_potential", "numba torch"),
        ("from funnel_bo.hmc import sample; from funnel_bo.rff import RFFModel", "numba botorch"),
        ("from funnel_bo.hmc import sample, temper", "ase numba"),
        ("from funnel_bo.stopping import LCModelStopper", "numba botorch gin optuna"),
        ("import funnel_bo.structure.files, funnel_bo.structure.ptm", "torch"),
        ("import funnel_bo.oracle.worker", "torch numba"),
    ],
)
def test_each_user_pays_only_for_their_own_imports(code, absent):
    check = f"{code}; import sys; sys.exit(' '.join(set({absent.split()}) & set(sys.modules)) or 0)"
    finished = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
