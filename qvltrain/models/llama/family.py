"""The plain decoder, which SmolLM2 has too, and which Qwen's families vary."""

from typing import Any

from qvltrain.errors import UserError
from qvltrain.models.decoder import Decoder, DecoderBlock
from qvltrain.models.family import ModelFamily
from qvltrain.models.hub_config import require, rope_settings
from qvltrain.models.layers.attention import SelfAttention
from qvltrain.models.layers.mlp import SwiGLU
from qvltrain.models.layers.norms import RMSNorm
from qvltrain.models.layers.sublayer import Sublayer
from qvltrain.models.shapes import TextShape

SUPPORTED = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "use_sliding_window": False,
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
}


class Llama(ModelFamily):
    def read_text_shape(self, config: dict[str, Any]) -> TextShape:
        rope, heads, padding_id = rope_settings(config), config["num_attention_heads"], config.get("pad_token_id")
        for scaling in (rope.get("rope_type"), rope.get("type")):
            if scaling not in (None, "default", "mrope"):
                raise UserError(f"RoPE scaling {scaling} is not supported")
        require(config | rope, SUPPORTED)
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        return TextShape(
            vocabulary=config["vocab_size"],
            hidden=config["hidden_size"],
            mlp=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=head_dim,
            eps=config.get("rms_norm_eps", 1e-6),
            rope_theta=float(rope.get("rope_theta", 1e4)),
            rope_axes=(0,) * (head_dim // 2),
            qk_norm=False,
            qkv_bias=bool(config.get("attention_bias")),
            output_bias=bool(config.get("attention_bias")),
            tied=bool(config.get("tie_word_embeddings")),
            padding_id=padding_id if padding_id is not None and 0 <= padding_id < config["vocab_size"] else None,
        )

    def build_decoder(self, shape: TextShape) -> Decoder:
        blocks = [DecoderBlock(shape, SelfAttention(shape, n), self.build_mlp(shape, n)) for n in range(shape.layers)]
        return Decoder(shape, blocks, RMSNorm(shape.hidden, shape.eps))

    def build_mlp(self, shape: TextShape, layer: int) -> Sublayer:
        return SwiGLU(shape, last=layer == shape.layers - 1, ends_block=True)
