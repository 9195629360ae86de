"""The learned search's constants, in the model's units: about Angstrom and eV. None depends on a formula."""

from dataclasses import dataclass

MAX_MOVING_ATOMS = 400


@dataclass(frozen=True)
class Settings:
    """`benchmarks/learned.py --set` varies them."""

    # The model
    n_cosines: int = 512  # for each of one or two elements; more elements share twice as many
    # Few features can fit the calls exactly and still be wild between them. So the noise is held to this share of
    # the force errors on structures that were new.
    noise_floor: float = 0.6

    # The walk
    work: float = 200.0  # for each call, in about milliseconds of a CPU core; it is counted in evaluations
    most_evaluations: int = 2_000  # for each call
    ramp: int = 5  # calls, before which the model does not deserve all that work
    heat: float = 0.5  # of the draw that is walked on: 0 is the posterior mean and 1 is Thompson sampling
    niche_share: float = 0.3  # of the parents are the lowest of their kind, however high

    # The choice
    shortlist: int = 10
    inflation: float = 2.0  # of the posterior's standard deviation, which leaves out what the features cannot hold
    optimism: float = 1.0  # the mean number of standard deviations that count for a candidate
    # What was picked for being low is mostly low by error. So uncertainty beyond this, for each atom, counts against.
    trust: float = 0.1
    distrust: float = 0.3
    scouting: float = 0.3  # of the calls may go to a kind of structure that the model knows nothing of
    gp_length: float = 1.0
    gp_noise: float = 0.7

    # Going down a basin
    least_gain: float = 0.012  # for which a call is spent before the end
    eager_gain: float = 0.15  # below which the lowest basin is finished before walking again
    largest_gain: float = 1.0  # beyond which the model's own minimum is as good a guess

    # The end
    most_calls: int = 300  # with no budget
    patience: int = 25
    patience_per_atom: float = 1.0
