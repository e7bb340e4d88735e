"""Runs the code of docs/walkthroughs.md, with a tiny model and a few pictures in place of the reader's."""

import json
import re
import shlex

import pytest
import yaml

from qvltrain.cli import main
from tests.support import ROOT, metrics, read_jsonl, write_picture

pytestmark = pytest.mark.slow

PICTURES = 12


def scans(folder):
    (folder / "scans").mkdir()
    for number in range(PICTURES):
        write_picture(folder / f"scans/{number:04d}.png", 64, 96, number)
        (folder / f"scans/{number:04d}.txt").write_text("Total: 41.20\n")


def photos(folder):
    (folder / "photos").mkdir()
    images = [{"id": number, "file_name": f"{number:04d}.png"} for number in range(PICTURES)]
    for image in images:
        write_picture(folder / "photos" / image["file_name"], 128, 64, image["id"])
    boxes = [{"image_id": image["id"], "category_id": 1, "bbox": [32, 8, 64, 32]} for image in images]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    (folder / "annotations.json").write_text(json.dumps(coco))


def follow(title, model):
    """Runs a section's blocks in their order, and returns what its Python has defined."""
    section = (ROOT / "docs/walkthroughs.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    defined = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", section.replace("tokens=1024", "tokens=48"), re.DOTALL):
        if language == "python":
            exec(code, defined)
        elif language == "yaml":
            config = yaml.safe_load(code.replace("max_new_tokens: 1024", "max_new_tokens: 48"))
            config["model"]["path"] = str(model)
            # Random weights need more steps, and an output matrix that learns too.
            config["model"]["full"], config["optim"]["lr"] = ["lm_head"], 1e-2
            config["trainer"] = {"max_epochs": 60, "val_check_interval": 20, "accelerator": "cpu"}
            with open("run.yaml", "w") as file:
                yaml.safe_dump(config, file)
        else:
            for line in code.splitlines():
                assert main(shlex.split(line)[1:]) == 0, line
    return defined


@pytest.mark.parametrize(
    ("title", "write_files", "metric", "perfect", "answer"),
    [
        ("Reading documents", scans, "cer", 0, "Total: 41.20"),
        ("Grounding", photos, "iou", 1, '[{"bbox_2d": [250, 125, 750, 625]}]'),
    ],
)
def test_from_raw_files_to_a_model_that_transformers_loads(
    untied_model, tmp_path, monkeypatch, capsys, title, write_files, metric, perfect, answer
):
    """Every picture has the same answer, which so small a model can learn."""
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path)
    defined = follow(title, untied_model)
    lines = read_jsonl("predictions.jsonl")
    assert [(line["response"], line["labels"]) for line in lines] == [(answer, answer)] * 2
    assert defined["answer"] == answer
    assert f'{{"{metric}": {perfect:.1f}' in capsys.readouterr().out
    assert perfect in [line.get(f"val/{metric}") for line in metrics(next(tmp_path.glob("runs/*")))]
    assert all("data:image/jpeg" in (tmp_path / page).read_text() for page in ("check.html", "worst.html"))
