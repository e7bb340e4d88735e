import os

import pytest
import torch

from qvltrain.demo.tiny_model import write_tiny_model
from tests.support import mixed_rows, write_rows

# Tiny models gain nothing from threads, and the tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["QVLTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Qwen3-VL with a tied head, 4 query heads and 2 key heads."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def untied_model(tmp_path_factory):
    """With a head of its own, and a padding index in the config."""
    return write_tiny_model(tmp_path_factory.mktemp("untied"), {"tie_word_embeddings": False, "pad_token_id": 68})


@pytest.fixture(scope="session")
def sft_rows(tmp_path_factory):
    """A JSONL file of 12 rows with none to three pictures, in three channels."""
    folder = tmp_path_factory.mktemp("rows")
    return write_rows(folder / "rows.jsonl", mixed_rows(folder, 12))
