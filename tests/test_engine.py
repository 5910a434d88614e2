"""Scheduling and the choice of buckets."""

import random

import pytest

from optimum_neuron_nxd import NxDNeuronConfig
from optimum_neuron_nxd.engine.request import Request, Sampling
from optimum_neuron_nxd.engine.stepper import first_bucket
from optimum_neuron_nxd.plan import buckets
from tests import tiny


@pytest.fixture
def tags(model, monkeypatch):
    """The graphs that the model runs."""
    runner, seen = model._exported.engine._stepper.runner, []
    real = runner.run
    monkeypatch.setattr(runner, "run", lambda graph, inputs: seen.append(graph.tag) or real(graph, inputs))
    return seen


def test_a_short_chat_runs_the_smallest_buckets(model, tags):
    model.generate([tiny.prompt(3)], max_new_tokens=3)
    assert tags == ["step_b1_t4_a16", "step_b1_t1_a16", "step_b1_t1_a16"]


def test_buckets_grow_with_the_sequence(model, tags):
    model.generate([tiny.prompt(15)], max_new_tokens=3)
    assert tags == ["step_b1_t8_a16", "step_b1_t8_a16", "step_b1_t1_a16", "step_b1_t1_a48"]


def test_rows_decode_together(model, tags):
    model.generate([tiny.prompt(4)] * 3, max_new_tokens=20)
    assert 19 <= sum("_t1_" in tag for tag in tags) <= 22


@pytest.mark.parametrize("seed", range(3))
def test_jobs_that_come_and_go_get_what_they_get_alone(model, seed):
    engine, chance = model._exported.engine, random.Random(seed)
    requests = [
        Request(
            tiny.prompt(chance.randint(1, 30), index),
            chance.randint(1, 25),
            Sampling(
                temperature=chance.choice([0, 1]),
                repetition_penalty=chance.choice([1, 1.4]),
                logit_bias=dict.fromkeys(range(chance.choice([0, 3, 40])), 1.0),
                seed=index,
            ),
        )
        for index in range(24)
    ]
    alone = [list(engine.run([request]))[-1][1].job.tokens for request in requests]
    jobs, arriving = [], list(requests)
    while arriving or engine.busy:
        if arriving and chance.random() < 0.4:
            jobs.append(engine.submit(arriving.pop(0)))
        if jobs and chance.random() < 0.1:
            engine.finish(chance.choice(jobs[-5:]))
        engine.step()
    assert {job.finish_reason for job in jobs} == {"length", "cancelled"}
    for job, expected in zip(jobs, alone, strict=True):
        assert job.tokens == (expected[: len(job.tokens)] if job.finish_reason == "cancelled" else expected)


@pytest.mark.parametrize(
    ("count", "overhead", "expected"),
    [(1, 8, 32), (37, 8, 32), (37, 200, 128), (120, 8, 128), (500, 8, 512), (600, 8, 512)],
)
def test_padding_is_weighed_against_more_steps(count, overhead, expected):
    assert first_bucket(count, (32, 128, 512), overhead) == expected


@pytest.mark.parametrize("batch", [1, 2, 4, 7, 64])
@pytest.mark.parametrize("length", [2, 33, 256, 511, 512, 1024, 1025, 4096, 131072])
def test_default_plans_are_small_and_cover_every_step(batch, length):
    config = buckets.with_buckets(NxDNeuronConfig(batch_size=batch, sequence_length=length))
    steps = [graph for graph in buckets.graphs(config) if graph.kind == "step"]
    assert len(steps) <= 12
    assert {(graph.batch, graph.tokens) for graph in steps} == {
        (g.batch, g.tokens) for g in steps if g.attended == length
    }
    assert {1, batch} <= set(config.batch_buckets)
    assert config.length_buckets[0] < 512
    assert config.prefill_buckets[0] <= 32
    assert buckets.with_buckets(config) == config
