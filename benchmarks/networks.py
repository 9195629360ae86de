"""Small real training jobs on scikit-learn's bundled data, each yielding its validation loss after every epoch."""

from functools import cache

import numpy as np
import torch
from sklearn import datasets
from torch import nn

EPOCHS = 30
NETWORK_TASKS = {
    "digits": datasets.load_digits,
    "cancer": datasets.load_breast_cancer,
    "diabetes": datasets.load_diabetes,
}
NETWORK_SPACE = {
    "lr": (1e-5, 0.3, "log"),
    "weight_decay": (1e-6, 0.1, "log"),
    "width": (4, 128, "log"),
    "dropout": (0.0, 0.7),
    "activation": ["ReLU", "Tanh", "Sigmoid"],
}


@cache
def split(task):
    x, y = NETWORK_TASKS[task](return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))[:768]
    x = torch.tensor((x - x.mean(0)) / (x.std(0) + 1e-9), dtype=torch.float32)[order]
    y = torch.tensor((y - y.mean()) / y.std(), dtype=torch.float32)[:, None] if task == "diabetes" else torch.tensor(y)
    cut = 2 * len(x) // 3
    return x[:cut], y[order][:cut], x[cut:], y[order][cut:]


def network_curve(task, lr, weight_decay, width, dropout, activation):
    x, y, x_held, y_held = split(task)
    torch.manual_seed(0)
    outputs, loss = (1, nn.MSELoss()) if task == "diabetes" else (int(y.max()) + 1, nn.CrossEntropyLoss())
    layers = nn.Linear(x.shape[1], width), getattr(nn, activation)(), nn.Dropout(dropout), nn.Linear(width, outputs)
    network = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), lr, weight_decay=weight_decay, fused=True)
    for _ in range(EPOCHS):
        network.train()
        for batch in torch.randperm(len(x)).split(192):
            optimizer.zero_grad()
            loss(network(x[batch]), y[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            value = float(loss(network.eval()(x_held), y_held))
        yield value


def random_settings(rng):
    def draw(spelling):
        if isinstance(spelling, list):
            return str(rng.choice(spelling))
        value = np.exp(rng.uniform(*np.log(spelling[:2]))) if len(spelling) == 3 else rng.uniform(*spelling)
        return type(spelling[0])(value)

    return {name: draw(spelling) for name, spelling in NETWORK_SPACE.items()}
