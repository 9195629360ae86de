import pytest
from matplotlib.figure import Figure

from funnel_bo.runs import figure


@pytest.fixture(autouse=True)
def quick_figure(monkeypatch, tmp_path):
    """Drawing takes longer than these runs do, and has tests of its own. Calculators write in the working folder."""
    monkeypatch.setattr(figure, "draw", lambda result: Figure((0.1, 0.1)))
    monkeypatch.chdir(tmp_path)
