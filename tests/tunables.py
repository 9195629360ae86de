"""Configurables that the tuning tests share. Run as a script, it is one worker on a study."""

import os
import signal
import sys
import time

import gin

from funnel_bo.tuning import tune_hyperparameters

BOWL = """
model/hyperparameter.class_to_tune = @Model
model/hyperparameter.h = (-2.0, 2.0)
model/hyperparameter.width = (1, 9)
"""


@gin.configurable
class Model:
    def __init__(self, h=0.0, width=4, kind=None):
        self.h = h
        self.width = width
        self.kind = kind


@gin.configurable
class BigModel(Model):
    def __init__(self, h=0.0):
        self.h = h


def bowl(fold):
    model = Model()
    return (model.h - 0.5) ** 2 + (model.width - 3) ** 2 / 10 + fold


def descent(fold):
    for step in range(1, 21):
        yield bowl(fold) + 1 / step


def send_width(pipe):
    pipe.send(Model().width)


if __name__ == "__main__":
    checkpoint = sys.argv[1]
    calls_until_killed = int(sys.argv[2])

    def objective(fold):
        global calls_until_killed
        calls_until_killed -= 1
        if calls_until_killed == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        return bowl(fold)

    gin.parse_config(BOWL)
    tune_hyperparameters(objective, checkpoint, n_calls=int(sys.argv[3]), folds_to_tune_on=2)
