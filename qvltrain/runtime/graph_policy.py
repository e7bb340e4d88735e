"""Which runs replay their small passes as CUDA graphs, and up to which size."""

from qvltrain.config import Config
from qvltrain.errors import UserError
from qvltrain.models.inputs import PassSize
from qvltrain.models.layers.backends import attention_by_shape, varlen_attention
from qvltrain.models.layers.block import blocks_of
from qvltrain.parallel.engines.engine import Engine
from qvltrain.runtime.memory import RecomputeChooser
from qvltrain.runtime.pass_graphs import PassGraphs, padded_tokens
from qvltrain.runtime.recorder import Recorder

MOST_TOKENS = 4096
# Tokens times a block's weights. An H100 runs so many in about the 4 ms that the host takes to launch the block.
MOST_WORK = 5e11
# Of the memory for activations. The graphs' pool serves nothing else, and generating for validation takes half.
LARGEST_SHARE = 0.25


def graphs_for(config: Config, engine: Engine) -> PassGraphs | None:
    setting, model = config.model.cuda_graphs, engine.model
    obstacles = {
        "a GPU": engine.device.type != "cuda",
        "parallel.strategy=ddp": engine.name != "ddp",
        "parallel.sequence=1": engine.mesh.sequence_size > 1,
        "a dense decoder, with any DeltaNet in its published shape": model.architecture.text.mixture is not None
        or not all(mixer.replayable for mixer in model.language.mixers()),
        "model.attention=triton or varlen": model.attention not in (attention_by_shape, varlen_attention),
        "model.compile=auto": config.model.compile != "auto",
        "model.recompute=auto or none": config.model.recompute not in ("auto", "none"),
        "a task that does not generate": config.needs.generation is not None,
    }
    missing = [need for need, unmet in obstacles.items() if unmet]
    if missing and setting is True:
        raise UserError(f"model.cuda_graphs: true needs {', '.join(missing)}; use auto")
    return PassGraphs(model, Recorder(engine.device).record) if setting and not missing else None


def reserve_for_graphs(chooser: RecomputeChooser, largest: PassSize, required: bool) -> PassSize:
    """The largest pass to replay. Its memory leaves the budget, but only if that makes no pass recompute."""
    engine, footprint = chooser.engine, chooser.footprint
    _, mixer, _, mlp = blocks_of(engine.model.language)[0].parts()
    most = min(MOST_TOKENS, MOST_WORK / (mixer.matmul_weights() + mlp.matmul_weights()))
    vision, plan = engine.model.architecture.vision, footprint.ladder[0]
    room = min(LARGEST_SHARE * chooser.budget, chooser.budget - footprint.peak(largest, plan))
    limit = PassSize(0, 0)
    while (tokens := padded_tokens(limit.tokens)) <= most:
        larger = PassSize(tokens, 0 if vision is None else tokens * vision.merge**2)
        if footprint.peak(larger, plan) > room:
            break
        limit = larger
    if limit.tokens:
        chooser.budget -= footprint.peak(limit, plan)
        engine.mesh.announce("CUDA graphs: for passes of under %s tokens", f"{limit.tokens:,}")
    elif required:
        raise UserError("model.cuda_graphs: true needs memory to spare; use auto, or a smaller batch.micro_tokens")
    return limit
