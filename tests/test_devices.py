from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from funnel_bo import Coordinator, FunnelModel, FunnelModelBatch
from funnel_bo.acquisition import (
    Gibbon,
    LogExpectedImprovement,
    MaxValueEntropy,
    optimize_on_simplex,
    qExpectedImprovement,
)
from funnel_bo.acquisition.selection import BATCH_POLICIES

from witnesses import compositions, landscape, table, trained


def tour(device, folder):
    """Call everything public on ``device``; returns the tensors and the picks."""
    x = compositions(60)
    rows = compositions(20, seed=1)
    large = compositions(1100, seed=2)
    points = torch.from_numpy(rows).to(device)
    model = FunnelModel(noise=0.5, device=device)
    model.observe(x[:50], landscape(x[:50]))
    model.observe(points[0], -399.0)
    model.save(folder / "model")
    model = FunnelModel.load(folder / "model").to(device)
    minima = model.sample_minima(rows, 8)
    candidates = list(enumerate(rows))
    batch = FunnelModelBatch(3, device=device)
    batch.observe(x.reshape(3, 20, 5), landscape(x).reshape(3, 20))
    batch.observe(points[:3], [-399.0] * 3, [True, False, True])
    batch[0] = model
    batch.reset(1)
    averaged = FunnelModel(repeats="mean", device=device)
    averaged.observe(x, landscape(x))
    averaged.observe(x[0], -390.0, noise=0.5)
    coordinator = Coordinator(max_model_size=32, device=device)
    for row in x:
        coordinator.tell(row, landscape(row))
    fantasy = model.condition_on_observations(points[1:3], points.new_full((2, 1), -400))
    tensors = [
        *model.predict(large),
        *batch.predict(rows),
        *coordinator.predict(rows),
        *averaged.predict(rows),
        *(batch.select(rows, 3, policy, pending=rows[:2])[[0, 2]] for policy in BATCH_POLICIES),
        batch.max_expected_improvement_at_data(),
        model.expected_improvement(rows),
        model.max_expected_improvement_at_data(),
        model.max_value_entropy(rows, minima),
        model.gibbon_batch(rows, minima.tolist()),
        model.similarity(rows, rows[0]),
        model.predictive_observation_correlation(rows, rows[0]),
        model.posterior(points, observation_noise=True).mean,
        fantasy.posterior(points).mean,
        MaxValueEntropy(model, rows, rows[:2])(points[:, None]),
        *Gibbon(model, large, rows[:2]).select(rows, 3),
        *qExpectedImprovement(model, X_pending=rows[:2]).select(rows, 3),
        qExpectedImprovement(model)(points[:4]),
        optimize_on_simplex(LogExpectedImprovement(model), 5)[1],
    ]
    picks = [assign(candidates, 5) for assign in (model.assign_by_mean, model.assign_q_ei, model.assign_gibbon)]
    picks += [coordinator.ask(candidates, 3, policy) for policy in ("thompson", "gibbon", "ei", "mes")]
    picks.append([report.retained_rank for report in batch.compress(10)])
    picks.append(model.compress(30).retained_rank)
    tensors.append(model.fit_hyperparameters().predict(rows)[0])
    assert all(tensor.device.type == device for tensor in tensors)
    return [tensor.cpu() for tensor in tensors], picks


def test_nothing_is_made_on_the_default_device(tmp_path):
    expected = tour("cpu", tmp_path)
    with torch.device("meta"):
        got = tour("cpu", tmp_path)
    torch.testing.assert_close(got[0], expected[0], rtol=0, atol=0)
    assert got[1] == expected[1]


def test_prediction_and_scoring_never_read_a_value():
    # Meta tensors hold no values, so anything that would wait for a GPU raises here.
    def on_meta(record):
        values = {field.name: getattr(record, field.name) for field in fields(record)}
        return replace(record, **{k: v.to("meta") for k, v in values.items() if isinstance(v, torch.Tensor)})

    model = trained()
    model._posterior = replace(on_meta(model.snapshot()), factor=on_meta(model.snapshot().factor))
    points = table(2000).to("meta")
    minima = model.sample_minima(points, 8)
    results = [
        *model.predict(points),
        model.log_expected_improvement(points),
        model.max_expected_improvement_at_data(),
        model.max_value_entropy(points, minima),
        model.gibbon_batch(points[:5], minima),
    ]
    assert all(result.is_meta for result in results)


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(tmp_path):
    expected = tour("cpu", tmp_path)
    got = tour("cuda", tmp_path)
    torch.testing.assert_close(got[0], expected[0], rtol=1e-5, atol=1e-5)
    assert got[1] == expected[1]


@pytest.mark.cuda
def test_cuda_scoring_does_not_synchronise():
    model = trained().to("cuda")
    points = table(5000).cuda()
    minima = model.sample_minima(points, 8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = model.gibbon_information(points, minima) + model.log_expected_improvement(points)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.isfinite(values.cpu().numpy()).all()


@pytest.mark.cuda
def test_cuda_honours_gpytorchs_setters():
    model = trained().to("cuda")
    model.covar_module.base_kernel.lengthscale = 0.25
    expected = trained(length_scale=0.25).predict(table(9))
    torch.testing.assert_close([part.cpu() for part in model.predict(table(9))], list(expected))
