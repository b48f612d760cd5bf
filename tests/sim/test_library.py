"""Every library kernel is clean, and is no longer so once any of its barriers, fences or waits is deleted.

A sample of the deletions is tried, and with LANEWISE_TEST_ALL=1 all of them. New kernels join in `workloads.py`.
"""

import importlib
import pkgutil
import random
import runpy
from pathlib import Path

import ml_dtypes
import pytest
import torch
from sim.expectations import how_many
from sim.mutation import deleted, recorded, spelled
from sim.workloads import WORKLOADS, normal

import lanewise as lw
from lanewise import ops
from lanewise.ops.gemv import config as gemv_config
from lanewise.ops.gemv import launch as gemv_launch

EXAMPLES = Path(__file__).parents[2] / "examples"
THROTTLE = "loaders.py: self.pipeline.wait()"  # for speed and not for order; the last test holds it
STAGE_COUNT = "hopper_sums.py: k_stage = self.stages.k_pipeline.wait()"  # for its result: dS comes after K anyway


@pytest.fixture(scope="module")
def launches():
    """Recording them holds each to having no findings. With any, every deletion would seem to be flagged."""
    return [launch for workload in WORKLOADS.values() for launch in recorded(*workload)]


def test_every_kernel_has_a_workload(launches):
    names = [module.name for module in pkgutil.walk_packages(ops.__path__, "lanewise.ops.")]
    modules = [importlib.import_module(name) for name in names if "pytorch" not in name]
    kernels = {x.__name__ for module in modules for x in vars(module).values() if isinstance(x, lw.Kernel)}
    missing = kernels - {launch.function.name for launch in launches}
    assert not missing, f"launch these in workloads.py: {missing}"


def test_kernels_are_clean_in_other_orders(launches):
    several = [launch for launch in launches if launch.grid != launch.function.cluster]
    for launch in how_many(sorted(several, key=lambda launch: launch.seconds)[:8], several):
        assert [launch.findings(seed) for seed in (0, 2, 3)] == [[]] * 3


@pytest.mark.parametrize("seed", [2, 3])
def test_examples_are_clean_in_other_orders(seed):
    """Their own tests run them in the first."""
    softmax, transpose, attention = (
        runpy.run_path(str(EXAMPLES / f"{name}.py"))[name] for name in ("softmax", "transpose", "attention")
    )
    with lw.simulate(seed=seed, strict=False) as run:
        softmax(torch.ones(3, 1500, requires_grad=True)).backward(torch.ones(3, 1500))
        transpose(normal(70, 131))
        attention(*(normal(2, 150, 40, dtype=ml_dtypes.bfloat16) for _ in range(3)), True)
    assert not run.findings


def test_every_deletion_is_flagged(launches):
    places = {}
    for launch in sorted(launches, key=lambda launch: launch.seconds):
        for site, instructions in launch.sites().items():
            places.setdefault(site, []).append((launch, instructions))
    sites = [site for site in sorted(places) if spelled(site) not in (THROTTLE, STAGE_COUNT)]
    assert len(sites) > 80
    sites = how_many(random.Random(0).sample(sites, 20), sites)
    survivors = [site for site in sites if not any(launch.findings_without(ops) for launch, ops in places[site])]
    assert not survivors, f"delete these lines, or add a workload that needs them: {list(map(spelled, survivors))}"


def test_the_throttle_orders_nothing_but_holds_the_queue_to_its_limit(monkeypatch):
    choices = []
    monkeypatch.setattr(gemv_launch, "choose", lambda *args: choices.append(gemv_config.choose(*args)) or choices[-1])
    (launch,) = recorded(*WORKLOADS["projection of constant weights"])
    (waits,) = [ops for site, ops in launch.sites().items() if spelled(site) == THROTTLE]
    config, _ = choices[-1]
    assert launch.most_in_flight() == config.in_flight < config.stages
    with deleted(waits):
        assert launch.most_in_flight() == config.stages
        assert not launch.findings()
