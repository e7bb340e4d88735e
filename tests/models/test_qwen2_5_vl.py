"""Qwen2.5-VL against transformers' model and processor, in fp32."""

import json
import random
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from qvltrain.config.schema import ModelConfig
from qvltrain.data.chat.conversation import parse_conversation
from qvltrain.data.files.rows import Row
from qvltrain.errors import RowError, UserError
from qvltrain.generation.generate import Generator, Request
from qvltrain.generation.sampling import Sampling
from qvltrain.generation.vllm.requests import prepare
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.footprint import Footprint
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.block import Recompute
from qvltrain.models.picture_cache import PictureCache
from qvltrain.models.qwen2_5_vl.vision import WIDTH_MULTIPLE
from qvltrain.models.registry import read_architecture
from tests.support import assert_close_tensors, chat, direct, reference, relative_error, write_picture
from tests.support.media_files import encode, make_encoder, shown, write_video
from tests.support.quantized import adapter_gradients
from tests.support.qwen2_5_vl import (
    SMALL_VIDEO,
    load_model,
    needs_transformers_5_27,
    processed,
    published_name,
    sample_rows,
    write_7b_description,
    write_model,
)

pytestmark = needs_transformers_5_27
TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("qwen2_5_vl"))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return sample_rows(tmp_path_factory.mktemp("rows"))


def assert_matches_transformers(folder, rows, engine=None, model=None):
    engine, model = engine or direct.build_engine(folder), model or load_model(folder)
    sequences = direct.sequences_of(folder, rows, **SMALL_VIDEO)
    batch, processor = direct.pack(engine, sequences), reference.load_processor(folder)
    inputs = [processed(processor, row) for row in rows]
    assert [sequence.ids.tolist() for sequence in sequences] == [one["input_ids"][0].tolist() for one in inputs]
    expected_logits = torch.cat([reference.logits(model, one) for one in inputs])
    assert relative_error(direct.logits(engine, batch), expected_logits) < TOLERANCE

    loss, gradients = direct.loss_and_gradients(engine, batch)
    expected = F.cross_entropy(expected_logits[batch.targets.index], batch.targets.label)
    expected.backward()
    assert relative_error(loss, expected) < TOLERANCE
    trained = ((name, value) for name, value in model.named_parameters() if value.requires_grad)
    expected_gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}
    expected_gradients = adapter_gradients(model) if isinstance(model, peft.PeftModel) else expected_gradients
    assert_close_tensors(gradients, expected_gradients, TOLERANCE)


@pytest.mark.parametrize("case", ["text", "picture", "video", "packed"])
def test_ids_logits_loss_and_gradients(folder, rows, case):
    assert_matches_transformers(folder, [rows[case]] if case in rows else list(rows.values()))


def test_a_frozen_tower_whose_mlp_is_widened(folder, rows):
    engine, model = direct.build_engine(folder, freeze=["vision"]), load_model(folder)
    assert engine.model.architecture.vision.mlp % WIDTH_MULTIPLE
    model.model.visual.requires_grad_(False).merger.requires_grad_(True)
    assert_matches_transformers(folder, [rows["picture"], rows["video"]], engine, model)


def test_published_head_sizes_and_a_tied_head_under_recomputation(tmp_path, rows):
    text = {"hidden_size": 128, "num_attention_heads": 1, "tie_word_embeddings": True}
    text["rope_scaling"] = {"type": "mrope", "mrope_section": [16, 24, 24]}
    engine = direct.build_engine(write_model(tmp_path, text, {"hidden_size": 80, "num_heads": 1}))
    for block, level in zip(engine.model.blocks(), list(Recompute)[1:]):
        block.recompute = level
    assert_matches_transformers(tmp_path, [rows["picture"], rows["mixed"]], engine)


def test_an_adapter_with_the_names_of_transformers_4(folder, rows, tmp_path):
    torch.manual_seed(0)
    alphas = {"model.language_model.layers.1.mlp.up_proj": 3}
    config = peft.LoraConfig(r=4, target_modules=r".*(_proj|qkv|attn.proj|mlp.[02])", alpha_pattern=alphas)
    config.init_lora_weights = False
    model = peft.get_peft_model(load_model(folder), config)
    model.save_pretrained(tmp_path)
    file, settings = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file({published_name(name): value.clone() for name, value in load_file(file).items()}, file)
    settings.write_text(published_name(settings.read_text()))
    assert {"base_model.model.visual.merger.mlp.0.lora_A.weight"} < load_file(file).keys()
    assert_matches_transformers(folder, [rows["mixed"]], direct.build_engine(folder, adapter=str(tmp_path)), model)


def test_the_config_and_names_of_transformers_5_give_the_same_model(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    load_model(folder).save_pretrained(tmp_path, save_original_format=False)
    assert "model.visual.merger.ln_q.weight" in load_file(tmp_path / "model.safetensors")
    assert read_architecture(tmp_path) == read_architecture(folder)
    assert_close_tensors(*(direct.build_engine(one).model.state_dict() for one in (tmp_path, folder)), 0)


def test_greedy_tokens(folder, rows):
    template, asked = make_encoder(folder, **SMALL_VIDEO).template, [rows["picture"], rows["video"], rows["mixed"]]
    prompts = [
        template.prompt(parse_conversation(Row(row | {"messages": row["messages"][:1]}, Path()))) for row in asked
    ]
    groups = Generator(direct.build_engine(folder).model, 256).generate(list(map(Request, prompts)), Sampling(6, (), 0))
    model, processor = load_model(folder), reference.load_processor(folder)
    for row, (completion,) in zip(asked, groups, strict=True):
        inputs = processed(processor, row, prompt=True)
        expected = model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)
        assert completion.ids == expected[0, -6:].tolist()


def test_cached_pictures_have_the_same_features(folder, rows):
    engine = direct.build_engine(folder, freeze=["vision", "aligner"])
    batches = [direct.pack(engine, direct.sequences_of(folder, [rows[name]])) for name in ("picture", "pictures") * 2]
    expected = [direct.logits(engine, batch) for batch in batches]
    engine.model.picture_cache = PictureCache(4, always_encode=True)
    assert all(relative_error(direct.logits(engine, batch), one) < 1e-6 for batch, one in zip(batches, expected))


def test_random_clips_of_a_file_have_the_positions_of_transformers_here_and_in_vllm(folder, tmp_path):
    rng, path = random.Random(0), write_video(tmp_path / "a.mp4", frames=70, rate=10, width=84, height=56)
    model, encoder = load_model(folder).model, make_encoder(folder, **SMALL_VIDEO)
    vision = encoder.template.architecture.vision
    for _ in range(25):
        total = rng.choice([70, 35, rng.randint(4, 70)])
        clip = {"path": path, "video_end": total / 10 - 0.05, "nframes": rng.choice([10, 20, rng.randint(2, 30)])}
        (sequence,) = encoder.encode(Row(chat("<video>?", "!", videos=[clip]), tmp_path))
        ids, pairs = torch.from_numpy(sequence.ids)[None], len(sequence.spans)
        seconds = 2 / VideoMetadata(total, fps=10, frames_indices=[0] * 2 * pairs).sampled_fps
        kinds, grid = 2 * (ids == model.config.video_token_id), torch.tensor([[pairs, 4, 6]])
        expected = model.get_rope_index(ids, kinds, None, grid, torch.tensor([seconds]))[0]
        assert sequence.positions().tolist() == expected[:, 0].t().tolist()
        (sent,) = prepare(Request(sequence), Sampling(1, ()), vision).images
        assert [int(pair * (sent.pair_seconds * 2)) for pair in range(pairs)] == [span.time for span in sequence.spans]


def test_listed_times_are_spread_evenly_and_tell_rows_apart(folder, rows):
    def sequence(*times):
        clip = {"frames": rows["video"]["videos"][0]["frames"][: len(times)], "timestamps": times}
        return encode(folder, chat("<video>", "!", videos=[clip]), **SMALL_VIDEO)

    assert [span.time for span in sequence(10, 11, 12, 13, 22).spans] == [0, 12, 24]
    assert [span.time for span in sequence(7).spans] == [0]
    assert sequence(0, 1, 2).digest() != sequence(0, 2, 4).digest()
    with pytest.raises(RowError, match="frames lie 1e\\+08 s apart"):
        sequence(0, 1e8)


@pytest.mark.parametrize("truncation", ["left", "right", "shrink"])
def test_truncation_keeps_a_clip_one_run(folder, rows, truncation):
    row = rows["video"] | chat("Before it. <video> After it.", "Yes.", "And more, and more?", "No.")
    whole = encode(folder, row, **SMALL_VIDEO)
    encoder = make_encoder(folder, **SMALL_VIDEO, max_length=len(whole) - 12, truncation=truncation)
    (fitted,) = encoder.encode(Row(row, Path()))
    assert re.search(r"\((#\d+)\1{3}\)", shown(encoder.template, fitted)) and len(fitted) < len(whole)
    assert [span.time for span in fitted.spans] == [0, 5, 11, 17]


def test_boxes_are_in_pixels_of_the_resized_picture_which_then_cannot_shrink(folder, tmp_path):
    pictures = [write_picture(tmp_path / f"{number}.png", 640, 480, number) for number in range(2)]
    row = chat("<image><image>", "<bbox>", images=pictures, objects={"bbox": [[64, 48, 320, 480]], "image_id": [1]})

    def seen(row, **data):
        encoder = make_encoder(folder, bbox_format="new", **data)
        return shown(encoder.template, encoder.encode(Row(row, tmp_path))[0])

    assert "(#391)(#391)»\n«assistant\n⟦[64, 48, 322, 476]»" in seen(row)
    assert "(#48)(#48)»\n«assistant\n⟦[22, 17, 112, 168]»" in seen(row, image_max_tokens=50)
    assert re.search(
        r"\(#\d\d\)\(#391\).*\[64, 48, 322, 476]", seen(row, max_length=500, truncation="shrink"), re.DOTALL
    )
    with pytest.raises(RowError, match="shrink cannot make them fit"):
        seen(row, max_length=400, truncation="shrink")
    shares = {"objects": {"bbox": [[0.5, 0.25]], "bbox_type": "norm1"}}
    assert "[322, 119]" in seen(row | shares)
    with pytest.raises(RowError, match="the row has 0 pictures"):
        seen(chat("?", "<bbox>", **shares))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"type": "yarn"}}, "RoPE scaling yarn is not supported"),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}, "three numbers that sum to 16"),
        ({"vision_config": {"hidden_act": "quick_gelu"}}, "vision hidden_act: quick_gelu is not supported"),
        ({"vision_config": {"window_size": 14}}, "the dimension window, got 0"),
    ],
    ids=["yarn", "section", "activation", "window"],
)
def test_what_cannot_run_is_refused(folder, tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        read_architecture(tmp_path)


@pytest.mark.parametrize("level", [Recompute.NONE, Recompute.FULL, None])
def test_the_memory_estimate_is_within_a_twentieth_of_the_live_bytes(tmp_path, monkeypatch, level):
    live_bytes = pytest.importorskip("tests.support.live_bytes", reason="needs Triton")
    write_7b_description(tmp_path, {"num_hidden_layers": 4}, {"depth": 4, "fullatt_block_indexes": [3]})
    live_bytes.pretend_gpu(monkeypatch)
    blueprint, size = Blueprint(ModelConfig(str(tmp_path), freeze=[])), PassSize(8192, 16000)
    footprint = Footprint(blueprint, 2)
    plan = None if level is None else footprint.uniform(level)
    estimate = footprint.forward_peak(size) if plan is None else footprint.peak(size, plan)
    assert estimate == pytest.approx(live_bytes.peak_bytes(blueprint, size, size.tokens, plan), rel=0.05)
