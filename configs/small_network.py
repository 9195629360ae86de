"""A small network that learns a wave, for tune_network.gin."""

import gin
import torch
from torch import nn


@gin.configurable
class Net(nn.Sequential):
    def __init__(self, width=32, depth=2, activation="ReLU"):
        layers = []
        for inputs in [2] + [width] * (depth - 1):
            layers += [nn.Linear(inputs, width), getattr(nn, activation)()]
        super().__init__(*layers, nn.Linear(width, 1))


@gin.configurable
def train(fold, optimizer=torch.optim.SGD, epochs=30):
    """Yield the validation loss after each epoch."""
    torch.manual_seed(fold)
    x = 4 * torch.rand(768, 2) - 2
    y = torch.sin(2 * x[:, :1]) * torch.cos(x[:, 1:]) + 0.05 * torch.randn(768, 1)
    network = Net()
    stepper = optimizer(network.parameters())
    for _ in range(epochs):
        for batch in torch.randperm(512).split(64):
            stepper.zero_grad()
            nn.functional.mse_loss(network(x[batch]), y[batch]).backward()
            stepper.step()
        yield nn.functional.mse_loss(network(x[512:]), y[512:]).item()
