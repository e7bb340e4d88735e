"""One run handed from layout to layout: other world sizes, sequence-parallel sizes and strategies."""

import pytest

import qvltrain
from tests.support import assert_close_tensors, make_config, weights
from tests.support.jobs import history
from tests.support.launch import launch

# Adam, because its moments must travel too. The large epsilon keeps rounding in a tiny gradient from becoming a step.
ADAM = {"lr": 1e-3, "eps": 1e-4, "schedule": "constant"}
MODELS = {"full": {}, "frozen-tower": {"freeze": ["vision"]}, "lora": {"lora": {"rank": 3}}}
# Ranks, nodes, and the `parallel` section of each step that they run.
SHORT = [
    (2, 1, [{"strategy": "zero3", "sequence": 2}, {"strategy": "fsdp"}]),
    (1, 1, [{"strategy": "ddp"}]),
    (3, 1, [{"strategy": "zero2", "offload": "optimizer", "keep": "all"}, {"strategy": "ddp"}]),
]
LONG = [
    (1, 1, [{"strategy": "ddp"}]),
    (4, 2, [{"strategy": "zero3", "sequence": 2}, {"strategy": "fsdp", "sequence": 4}, {"strategy": "zero1"}]),
    (2, 1, [{"strategy": "zero3"}, {"strategy": "zero2", "offload": "optimizer"}, {"strategy": "ddp", "sequence": 2}]),
    (4, 2, [{"strategy": "fsdp", "shard_devices": 2}]),
    (3, 1, [{"strategy": "zero3", "offload": "all"}, {"strategy": "fsdp", "offload": "all"}]),
    (1, 1, [{"strategy": "ddp"}]),
]


@pytest.mark.parametrize(
    ("legs", "models"),
    [(SHORT, ["full"]), pytest.param(LONG, list(MODELS), marks=pytest.mark.slow)],
    ids=["short", "long"],
)
def test_a_run_resumes_under_any_other_layout(tiny_model, sft_rows, tmp_path, legs, models):
    def config(output, model, steps, **sections):
        sections |= {"model": MODELS[model], "optim": ADAM, "trainer": {"max_steps": steps}}
        return make_config(tiny_model, sft_rows, tmp_path / output / model, checkpoint={"keep": 99}, **sections)

    steps = 0
    for ranks, nodes, layouts in legs:
        cases = {}
        for steps, parallel in enumerate(layouts, start=steps + 1):  # noqa: B020
            cases |= {(model, steps): config("handed", model, steps, parallel=parallel) for model in models}
        results = launch(tmp_path, ranks, cases, nodes)
        for model, step in cases:
            assert results[model, step][0].steps == step
            assert len(list(tmp_path.glob(f"handed/{model}/checkpoints/step-{step}/*.safetensors"))) == ranks

    for model in models:
        handed = tmp_path / "handed" / model
        whole = qvltrain.fit(config("whole", model, steps), ["checkpoint.every_n_steps=1"]).output_dir
        assert history(handed) == [pytest.approx(line, rel=1e-5) for line in history(whole)]
        # Each layout's shards export in this process, which has no ranks and no GPU.
        for step in range(1, steps + 1):
            exports = (qvltrain.export(run / f"checkpoints/step-{step}", run / f"{step}") for run in (handed, whole))
            assert_close_tensors(*map(weights, exports), 1e-5)
