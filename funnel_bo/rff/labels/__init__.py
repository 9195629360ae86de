"""From the frames that people have to the frames that a model may learn from, for both energy models."""

from funnel_bo.rff.labels.reader import Labelled, read_labels

__all__ = ["Labelled", "read_labels"]
