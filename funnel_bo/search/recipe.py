"""The parts of a direct search, put together by the price of a call."""

import math
from dataclasses import dataclass, replace

from funnel_bo.moves.disturbances import DISTURBANCES
from funnel_bo.moves.extension import with_extensions
from funnel_bo.moves.move import Mixture, Move
from funnel_bo.moves.regrowth import ALLOY_REGROWTHS, REGROWTHS
from funnel_bo.search.descriptors import Describe
from funnel_bo.search.hopping import Hopping
from funnel_bo.search.minimum import FINAL
from funnel_bo.search.terrain import Terrain
from funnel_bo.system.elements import IS_METAL, IS_NOBLE

_HOP_SHARE = 0.75  # of a wave, in a covalent or ionic cluster


@dataclass(frozen=True)
class Pace:
    """How freely calls are spent. Waves are counted from the last gain."""

    narrow_until: int  # till then the selector may pick fewer than q; later its favourites are in doubt
    most_disturbances: int
    least_disturbances: int
    all_disturbances_after: float
    isomer_tolerance: float  # of the polish, for all but the best


# A descent takes less time than planning it does.
COMPILED_PACE = Pace(
    narrow_until=80,
    most_disturbances=1,
    least_disturbances=0,
    all_disturbances_after=math.inf,
    isomer_tolerance=FINAL,
)
# Full waves keep workers or a device busy, and real materials are less like the pair model.
PAID_PACE = Pace(
    narrow_until=0,
    most_disturbances=3,
    least_disturbances=1,
    all_disturbances_after=8,
    isomer_tolerance=1e-8,
)


@dataclass(frozen=True)
class Recipe:
    terrain: Terrain
    describe: Describe
    pace: Pace
    policy: str
    q: int
    seed: int
    max_isomers: int
    screened: Mixture = REGROWTHS  # the selector judges their candidates
    disturbance: Move = DISTURBANCES  # always relaxed
    hopping: Hopping | None = None
    hop_share: float = 0.0  # of q; at 1, there are no other moves


def with_suitable_moves(recipe: Recipe, has_chemistry: bool) -> Recipe:
    """Metals, noble gases and model atoms pack closely. Other elements may not, and assemblies never do."""
    system = recipe.terrain.system
    if not system.is_loose:
        return replace(recipe, hopping=Hopping(recipe.terrain), hop_share=1.0)
    recipe = replace(recipe, screened=with_extensions(ALLOY_REGROWTHS if recipe.terrain.is_alloy else REGROWTHS))
    if has_chemistry and not (IS_METAL | IS_NOBLE)[system.numbers].all():
        return replace(recipe, hopping=Hopping(recipe.terrain), hop_share=_HOP_SHARE)
    return recipe
