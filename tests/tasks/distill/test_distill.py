"""Whole steps against the formula on transformers' logits, and what is refused."""

import contextlib
import json
import shutil

import lightning as L
import peft
import pytest
import torch
import transformers

import qvltrain
from qvltrain.commands.check import run_check
from qvltrain.errors import UserError
from qvltrain.generation.builtin import BuiltinEngine
from qvltrain.tasks.distill.module import DistillModule
from tests.support import (
    assert_close_tensors,
    chat,
    make_config,
    metrics,
    read_jsonl,
    reference,
    write_picture,
    write_rows,
)
from tests.support.distill import distill_config, token_losses, write_teacher
from tests.support.mixtures import write_mixture
from tests.support.quantized import load_nf4
from tests.support.qwen3_5 import write_qwen3_5

FORMULA = {"beta": 0.3, "temperature": 1.3, "sft_alpha": 0.2}


class Gradients(L.Callback):
    def on_after_backward(self, trainer, module):
        family = module.blueprint.architecture.family
        self.values = {family.hub_name(name): value.grad.clone() for name, value in module.model.named_parameters()}


def first_step(config, module=None):
    gradients = Gradients()
    result = qvltrain.fit(config, ["trainer.max_steps=1"], module=module, callbacks=[gradients])
    return result.metrics, gradients.values


def assert_step_is(line, gradients, student, loss):
    loss.backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: value.grad for name, value in student.named_parameters() if value.grad is not None}
    assert_close_tensors({name: gradients[name] for name in expected}, expected, 1e-4)


def expected_losses(student, teacher, processor, rows, **formula):
    return [token_losses(student, teacher, *reference.encode(processor, row), **formula) for row in rows]


def test_a_step_on_the_rows_answers(tiny_model, teacher, sft_rows, tmp_path):
    distill, rows = FORMULA | {"channel_weights": {"multi": 3.0}}, read_jsonl(sft_rows)[:4]
    config = distill_config(tiny_model, teacher, sft_rows, tmp_path, distill, batch={"micro_tokens": 100})
    line, gradients = first_step(config)
    student, processor = reference.load_model(tiny_model), reference.load_processor(tiny_model)
    losses = expected_losses(student, reference.load_model(teacher), processor, rows, **FORMULA)
    total = sum((3 if row["channel"] == "multi" else 1) * loss.sum() for row, loss in zip(rows, losses))
    assert_step_is(line, gradients, student, total / sum(map(len, losses)))
    assert line["loss/multi"] == pytest.approx(losses[2].mean().item(), rel=1e-5)
    assert line["on_policy"] == 0 < line["divergence"] < line["loss/text"]


class Recording(DistillModule):
    samples = []  # noqa: RUF012

    def create_rollout_engine(self):
        class Engine(BuiltinEngine):
            def generate(self, requests, sampling):
                completions = super().generate(requests, sampling)
                Recording.samples += [(request.row, one.ids) for request, (one,) in zip(requests, completions)]
                return completions

        return Engine(self.config, self.engine)


@pytest.mark.parametrize("lmbda", [0.99, 1])
def test_a_step_on_the_students_samples(lmbda, tiny_model, teacher, sft_rows, tmp_path, monkeypatch):
    """The last answers give way, the earlier ones carry no loss, and there is no cross-entropy."""
    monkeypatch.setattr(Recording, "samples", [])
    rows = read_jsonl(sft_rows)[1:4]
    prompts = [row | {"messages": row["messages"][:-1]} for row in rows]
    file = write_rows(tmp_path / "rows.jsonl", [*prompts[:2], rows[2]] if lmbda == 1 else rows)
    config = distill_config(tiny_model, teacher, file, tmp_path / "run", FORMULA | {"lmbda": lmbda})
    line, gradients = first_step(config, Recording)
    student, processor = reference.load_model(tiny_model), reference.load_processor(tiny_model)
    teacher_model, losses = reference.load_model(teacher), []
    for row, ids in Recording.samples:
        inputs, _ = reference.encode(processor, prompts[row], "<|im_start|>assistant\n")
        labels = torch.tensor([-100] * inputs["input_ids"].shape[1] + ids)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(ids)))
        losses.append(token_losses(student, teacher_model, inputs, labels, **FORMULA | {"sft_alpha": 0}))
    assert sorted(row for row, _ in Recording.samples) == [0, 1, 2]
    assert_step_is(line, gradients, student, torch.cat(losses).mean())
    assert (line["on_policy"], line["completion/tokens"]) == (1, sum(map(len, losses)) / 3)
    assert "loss/multi" in line


def test_a_picture_that_fails_in_a_sampled_step_is_a_bad_row(tiny_model, teacher, tmp_path):
    picture = write_picture(tmp_path / "picture.png", 96, 96)

    class LosesPicture(DistillModule):
        def setup_task(self, training):
            super().setup_task(training)
            (tmp_path / "picture.png").unlink()

    file = write_rows(tmp_path / "rows.jsonl", [chat("<image>", images=[picture]), chat("hi")])
    config = distill_config(tiny_model, teacher, file, tmp_path / "run", {"lmbda": 1}, data={"on_bad_row": "skip"})
    line, _ = first_step(config, LosesPicture)
    assert line["skipped_rows"] == 1 and line["grad_norm"] > 0


def write_text_model(folder, tokenizer_of, rows):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 6}
    config = transformers.LlamaConfig(vocab_size=rows, num_key_value_heads=2, initializer_range=0.2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_of / name, folder)
    return folder


@pytest.mark.slow
def test_a_teacher_of_another_family_with_more_rows(tiny_model, sft_rows, tmp_path):
    llama, rows = write_text_model(tmp_path / "llama", tiny_model, 336), [chat("see", "a tree"), chat("and?", "no")]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    line, gradients = first_step(distill_config(tiny_model, llama, file, tmp_path / "run"))
    student, processor = reference.load_model(tiny_model), reference.load_processor(tiny_model)
    losses = expected_losses(student, reference.load_model(llama), processor, rows)
    assert_step_is(line, gradients, student, torch.cat(losses).mean())
    with pytest.raises(UserError, match=r"distill\.teacher: .* is a text-only model, but the rows have pictures"):
        qvltrain.fit(distill_config(tiny_model, llama, sft_rows, tmp_path / "pictures"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
def test_a_teacher_of_another_family_reads_pictures(family, tiny_model, sft_rows, tmp_path):
    folder = tmp_path / family
    other = write_qwen3_5(folder) if family == "qwen3_5" else write_mixture(folder, tiny_model)
    line, gradients = first_step(distill_config(tiny_model, other, sft_rows, tmp_path / "run"))
    student, processor = reference.load_model(tiny_model), reference.load_processor(tiny_model)
    losses = expected_losses(student, reference.load_model(other), processor, read_jsonl(sft_rows)[:4])
    assert_step_is(line, gradients, student, torch.cat(losses).mean())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_16_bits_stay_near_float32(precision, tiny_model, teacher, sft_rows, tmp_path):
    config = distill_config(tiny_model, teacher, sft_rows, tmp_path / "32", FORMULA)
    half = config | {"output_dir": str(tmp_path / "16"), "trainer": config["trainer"] | {"precision": precision}}
    (line, _), (expected, _) = first_step(half), first_step(config)
    for key in ("loss", "divergence", "grad_norm"):
        assert line[key] == pytest.approx(expected[key], rel=2e-2)


def test_a_student_samples_no_row_that_its_teacher_lacks(teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(Recording, "samples", [])
    student, file = write_text_model(tmp_path / "llama", teacher, 3200), write_rows(tmp_path / "r.jsonl", [chat("hi")])
    first_step(distill_config(student, teacher, file, tmp_path / "run", {"lmbda": 1}), Recording)
    assert max(Recording.samples[0][1]) < 320


@pytest.mark.slow
def test_a_quantised_teacher_with_an_adapter(tiny_model, teacher, sft_rows, tmp_path):
    tuning = {"model": {"lora": {"rank": 4}, "quantize": "nf4"}, "optim": {"lr": 1e-2}}
    adapter = qvltrain.fit(make_config(teacher, sft_rows, tmp_path / "adapter", **tuning)).final
    distill = {"teacher_quantize": "nf4", "teacher_adapter": str(adapter)}
    line, gradients = first_step(distill_config(tiny_model, teacher, sft_rows, tmp_path / "run", distill))
    student, processor = reference.load_model(tiny_model), reference.load_processor(tiny_model)
    adapted = peft.PeftModel.from_pretrained(load_nf4(teacher), adapter).train()
    losses = expected_losses(student, adapted, processor, read_jsonl(sft_rows)[:4])
    assert_step_is(line, gradients, student, torch.cat(losses).mean())


def test_rows_without_answers_point_to_lmbda(tiny_model, teacher, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [chat("see")])
    with pytest.raises(UserError, match=r"rows\.jsonl:1: no labelled token.*distill\.lmbda=1"):
        qvltrain.fit(distill_config(tiny_model, teacher, file, tmp_path / "run", {"lmbda": 0.5}))


def test_a_run_is_tied_to_its_teachers_weights_and_not_to_their_place(tiny_model, teacher, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [chat("see", "a tree")])

    def fit(teacher, steps):
        return qvltrain.fit(distill_config(tiny_model, teacher, file, tmp_path / "run", trainer={"max_steps": steps}))

    fit(teacher, 1)
    with pytest.raises(UserError, match=r"distill\.teacher: .* holds other weights"):
        fit(tiny_model, 2)
    with pytest.raises(UserError, match=r"^distill\.teacher: .*final would be deleted"):
        fit(tmp_path / "run" / "final", 2)
    fit(shutil.copytree(teacher, tmp_path / "moved"), 2)
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2]


def test_validate_and_predict(tiny_model, sft_rows, tmp_path):
    """A model does not diverge from itself, on the rows' answers or on its own. To predict needs no teacher."""
    rows = write_rows(tmp_path / "rows.jsonl", read_jsonl(sft_rows)[:2])
    sections = {"data": {"val": [str(rows)]}, "validation": {"generate": True, "max_new_tokens": 2}}
    for lmbda in (0, 1):
        result = qvltrain.validate(distill_config(tiny_model, tiny_model, rows, tmp_path, {"lmbda": lmbda}, **sections))
        assert result["val/loss"] == pytest.approx(0, abs=1e-6) and "val/exact_match" in result
    configs = (
        distill_config(tiny_model, "", rows, tmp_path, **sections),
        make_config(tiny_model, rows, tmp_path, **sections),
    )
    for name, config in zip(("ours.jsonl", "sft.jsonl"), configs):
        qvltrain.predict(config, input=rows, output=tmp_path / name)
    assert read_jsonl(tmp_path / "ours.jsonl") == read_jsonl(tmp_path / "sft.jsonl")


def test_the_lowest_divergence_can_be_kept(tiny_model, teacher, sft_rows, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", read_jsonl(sft_rows)[:1])
    sections = {"data": {"val": [str(rows)]}, "checkpoint": {"monitor": "val/divergence"}}
    config = distill_config(tiny_model, teacher, rows, tmp_path / "run", **sections)
    qvltrain.fit(config, ["trainer.max_steps=2", "trainer.max_epochs=2"])
    first, second = (line["val/divergence"] for line in metrics(tmp_path / "run"))
    best = json.loads((tmp_path / "run/checkpoints/best.json").read_text())
    assert first != second and best["value"] == min(first, second)


def with_swapped_tokens(folder):
    file = write_teacher(folder) / "tokenizer.json"
    description = json.loads(file.read_text())
    ids = description["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(description))
    return folder


def without_weights(folder):
    (write_teacher(folder) / "model.safetensors").unlink()
    return folder


REFUSED = {
    "none": (lambda _: "", "distill.teacher: required"),
    "missing": (lambda folder: folder, "distill.teacher: .* is neither a folder nor a hub id"),
    "empty": (without_weights, "distill.teacher: .* has no model.safetensors"),
    "tokens": (with_swapped_tokens, "another tokenizer than the student: id 64 is 'b' to the teacher and 'a' to"),
    "patch": (lambda folder: write_teacher(folder, vision={"patch_size": 8}), "geometry.*patch size is 8, not 16"),
    "table": (lambda folder: write_teacher(folder, vision={"num_position_embeddings": 64}), "geometry.*table_index"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_teacher_that_cannot_teach_is_named(case, tiny_model, sft_rows, tmp_path):
    write, message = REFUSED[case]
    config = distill_config(tiny_model, write(tmp_path / "teacher"), sft_rows, tmp_path / "run")
    with pytest.raises(UserError, match=message):
        qvltrain.fit(config)
    # It needs no weights.
    with contextlib.nullcontext() if case == "empty" else pytest.raises(UserError, match=message):
        run_check(qvltrain.load_config(config))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.new_tokens=[<seal>]"], "is no token to the teacher and '<seal>' to the student"),
        (["parallel.sequence=8"], "parallel.sequence: 8 does not divide the teacher's 4 query heads"),
        (["distill.rollout.asynchronous=true"], "distill.rollout.asynchronous: only GRPO"),
        (
            ["distill.lmbda=1", "distill.rollout={engine: builtin, retries: 1}"],
            "distill.rollout.retries: has no effect",
        ),
    ],
)
def test_settings_that_cannot_work_are_named(overrides, message, tiny_model, teacher, sft_rows, tmp_path):
    with pytest.raises(UserError, match=message):
        qvltrain.fit(distill_config(tiny_model, teacher, sft_rows, tmp_path), overrides)


def test_keys_without_effect_are_named(tiny_model, teacher, sft_rows, tmp_path):
    config = distill_config(tiny_model, teacher, sft_rows, tmp_path, {"sft_alpha": 0.1, "top_k": 5})
    idle = [qvltrain.load_config(config, [f"distill.lmbda={share}"]).distill.idle_keys() for share in (0, 0.5, 1)]
    assert [[remark.split()[0] for remark in one] for one in idle] == [["distill.top_k"], [], ["distill.sft_alpha"]]
