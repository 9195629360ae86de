import numpy as np
import pytest
from scipy.spatial.distance import pdist

from funnel_bo.moves.disturbances import random_cluster
from funnel_bo.moves.regrowth import REGROWTHS
from funnel_bo.moves.surface import rearrange_surface
from funnel_bo.moves.survey import Survey
from funnel_bo.potentials import LennardJones
from funnel_bo.search import find_minimum
from funnel_bo.search.selectors import ByEstimate, Preview

from clusters import LJ_MINIMA, MACKAY


def test_steering_beats_its_control():
    """The benchmark's ratio is about 2, and 24 seeds carry an error of about 20%."""

    def cost(policy):
        runs = [find_minimum(LennardJones(), 38, 20_000, seed, policy, LJ_MINIMA[38]) for seed in range(500, 524)]
        return sum(run.charged for run in runs)

    assert cost("uniform") > 1.3 * cost("gibbon")


def test_a_compact_proposal_is_expected_to_land_lower():
    loose = random_cluster(55, np.random.default_rng(0))
    selector = ByEstimate(REGROWTHS.shares)
    previews = [
        Preview(np.ones(1), selector.estimate(x, Survey.of(x))[0], Survey.of(x).counts) for x in (loose, MACKAY)
    ]
    assert previews[1].estimate < previews[0].estimate - 10 and selector.choose(previews, 1) == [1]


def test_picked_symmetries_gain_and_none_dies_out():
    steering = ByEstimate(REGROWTHS.shares)
    assert steering.shares() == pytest.approx(REGROWTHS.shares)
    for _ in range(200):
        steering.start_tallying(range(6))
        steering.tally(2, 0.0)
    shares = steering.shares()
    assert shares.sum() == pytest.approx(1) and shares.argmax() == 2 and (shares > 0.3 * REGROWTHS.shares).all()


@pytest.mark.parametrize(("regrown", "disturbed", "share"), [(1.0, 0.0, 0.1), (0.0, 1.0, 1.0)])
def test_disturbances_follow_what_they_find(regrown, disturbed, share):
    steering = ByEstimate(REGROWTHS.shares)
    for _ in range(100):
        steering.tally(0, regrown)
        steering.tally(None, disturbed)
    assert steering.disturbance_share() == share


def test_shuffles_give_other_surfaces_that_are_about_as_good():
    rng = np.random.default_rng(0)
    start = rearrange_surface(MACKAY[np.argsort(np.linalg.norm(MACKAY - MACKAY[0], axis=1))[:48]], rng)[0]
    shuffled = [rearrange_surface(start, rng, shuffle=True)[0] for _ in range(20)]
    assert len({pdist(positions).sum().round(6) for positions in shuffled}) > 1
    assert all(abs((pdist(positions) < 1.22).sum() - (pdist(start) < 1.22).sum()) <= 2 for positions in shuffled)
