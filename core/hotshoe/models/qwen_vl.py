"""Qwen2-VL and Qwen2.5-VL: Qwen2, with rotary positions on three axes, behind a vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import msgspec

from hotshoe.layers import (
    Amount,
    DenseMlp,
    Depth,
    Mlp,
    Positive,
    Rope,
    StoredLinear,
    StoredNorm,
    activation_named,
    read_config,
)
from hotshoe.layers.config import unusable
from hotshoe.layers.vision import QuickGeluMlp, VisionBlock, VisionDecoder, VisionTransformer
from hotshoe.models.qwen import Qwen2
from hotshoe.spec import Activate, Gate, ModelFactory, Vision

# transformers has saved these models under both sets of names.
_ALIASES = {
    "model.": ["model.language_model.", "language_model.", ""],
    "visual.": ["model.visual."],
}


class _Text(Qwen2, kw_only=True):
    num_key_value_heads: Positive | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    max_window_layers: int = 80

    def rope(self, index: int) -> Rope:
        given = self.rope_settings().items()
        scaling = {key: "default" if value == "mrope" else value for key, value in given}
        return self.rope_from(scaling, mrope_section=(16, 24, 24))


class _Axial(msgspec.Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Amount = 10000.0


class _Tower(msgspec.Struct, kw_only=True):
    depth: Depth = 32
    hidden_size: Positive = 3584
    num_heads: Positive = 16
    in_channels: Literal[3] = 3
    patch_size: Positive = 14
    spatial_merge_size: Positive = 2
    temporal_patch_size: Positive = 2
    rope_parameters: _Axial = _Axial()

    def __post_init__(self) -> None:
        if self.widths[0] % (4 * self.num_heads):
            raise ValueError("the vision tower's head size must be a multiple of 4")

    @property
    def widths(self) -> tuple[int, int]:
        """Its own, and its result's."""
        raise NotImplementedError

    @property
    def window(self) -> int | None:
        return None

    def is_windowed(self, index: int) -> bool:
        return False

    def norm(self, name: str) -> StoredNorm:
        raise NotImplementedError

    def mlp(self, name: str) -> Mlp:
        raise NotImplementedError

    def block(self, index: int) -> VisionBlock:
        name, width = f"visual.blocks.{index}", self.widths[0]
        return VisionBlock(
            attention_norm=self.norm(f"{name}.norm1"),
            qkv=_linear(f"{name}.attn.qkv", 3 * width, width),
            output=_linear(f"{name}.attn.proj", width, width),
            mlp_norm=self.norm(f"{name}.norm2"),
            mlp=self.mlp(f"{name}.mlp"),
            windowed=self.is_windowed(index),
        )

    def vision(self, token_ids: tuple[int, int, int]) -> Vision:
        (width, output_width), side = self.widths, self.patch_size
        joined = width * self.spatial_merge_size**2
        transformer = VisionTransformer(
            patches="visual.patch_embed.proj",
            patch_shape=(width, self.in_channels, self.temporal_patch_size, side, side),
            merge_size=self.spatial_merge_size,
            num_heads=self.num_heads,
            rope_theta=self.rope_parameters.rope_theta,
            blocks=[self.block(index) for index in range(self.depth)],
            merge_norm=self.norm("visual.merger.ln_q"),
            merger=DenseMlp(
                _linear("visual.merger.mlp.0", joined, joined),
                Activate("gelu"),
                _linear("visual.merger.mlp.2", output_width, joined),
            ),
        )
        return Vision(
            token_ids=token_ids,
            patch_size=side,
            merge_size=self.spatial_merge_size,
            window=self.window,
            num_frames=self.temporal_patch_size,
            width=width,
            output_width=output_width,
            tensors=["visual.*", "model.visual.*"],
            bind=transformer.bind,
        )


class _Qwen2Tower(_Tower, kw_only=True):
    embed_dim: Positive = 1280
    hidden_act: str = "quick_gelu"
    mlp_ratio: Amount = 4

    @property
    def widths(self) -> tuple[int, int]:
        return self.embed_dim, self.hidden_size

    def norm(self, name: str) -> StoredNorm:
        return StoredNorm(name, self.embed_dim, 1e-6, centered=True)

    def mlp(self, name: str) -> Mlp:
        width, inner = self.embed_dim, int(self.embed_dim * self.mlp_ratio)
        up, down = _linear(f"{name}.fc1", inner, width), _linear(f"{name}.fc2", width, inner)
        if self.hidden_act == "quick_gelu":
            return QuickGeluMlp(up, down)
        return DenseMlp(up, Activate(activation_named(self.hidden_act)), down)


class _Qwen25Tower(_Tower, kw_only=True):
    hidden_act: str = "silu"
    intermediate_size: Positive = 3420
    out_hidden_size: Positive = 3584
    window_size: Positive = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.window:
            raise ValueError("window_size must be at least patch_size * spatial_merge_size")

    @property
    def widths(self) -> tuple[int, int]:
        return self.hidden_size, self.out_hidden_size

    @property
    def window(self) -> int:
        return self.window_size // self.spatial_merge_size // self.patch_size

    def is_windowed(self, index: int) -> bool:
        return index not in self.fullatt_block_indexes

    def norm(self, name: str) -> StoredNorm:
        return StoredNorm(name, self.hidden_size, 1e-6)

    def mlp(self, name: str) -> Mlp:
        width, inner = self.hidden_size, self.intermediate_size
        gate_up = dict.fromkeys((f"{name}.gate_proj", f"{name}.up_proj"), inner)
        return DenseMlp(
            StoredLinear(gate_up, width, bias=True),
            Gate(activation_named(self.hidden_act)),
            _linear(f"{name}.down_proj", width, inner),
        )


class _Whole(msgspec.Struct, kw_only=True):
    vision_config: dict[str, Any]
    text_config: dict[str, Any] | None = None
    """Older configs have its keys at the top."""
    tie_word_embeddings: bool = False
    vision_start_token_id: int = 151652
    image_token_id: int = 151655
    vision_end_token_id: int = 151653


def _linear(name: str, num_outputs: int, num_inputs: int) -> StoredLinear:
    return StoredLinear({name: num_outputs}, num_inputs, bias=True)


def _read(tower: type[_Tower], config: Mapping[str, Any]) -> ModelFactory:
    whole = read_config(config, _Whole)
    text = read_config(whole.text_config or config, _Text)
    text.tie_word_embeddings |= whole.tie_word_embeddings
    token_ids = whole.vision_start_token_id, whole.image_token_id, whole.vision_end_token_id
    vision = read_config(whole.vision_config, tower).vision(token_ids)
    if vision.output_width != text.hidden_size:
        raise unusable("the vision tower's result must be as wide as the text's hidden_size")
    return partial(VisionDecoder, replace(text.architecture(), aliases=_ALIASES), vision)


qwen2_vl = partial(_read, _Qwen2Tower)
qwen2_5_vl = partial(_read, _Qwen25Tower)
