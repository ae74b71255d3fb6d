"""The files in which sentence-transformers keeps what follows a model's last layer."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import torch

from hotshoe.checkpoint.metadata import read_text
from hotshoe.checkpoint.tensor_files import load_tensors
from hotshoe.spec import (
    Activation,
    CheckpointError,
    Dense,
    DenseWeight,
    Linear,
    PoolingMode,
    PoolingSettings,
    Source,
)

T = TypeVar("T")

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS: dict[str, Activation | Literal["tanh"] | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_SCORE_ACTIVATIONS: dict[str, Literal["sigmoid"] | None] = {"Identity": None, "Sigmoid": "sigmoid"}


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        is_built_in = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_built_in else self.type


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Positive | None = None
    activation_fn: str | None = None


class _Transformer(msgspec.Struct):
    max_seq_length: _Positive | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None


class _Tokenizer(msgspec.Struct):
    model_max_length: Annotated[float, msgspec.Meta(ge=1)] | None = None


class _Pooling(msgspec.Struct):
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


def read_pooling(source: Source, config: Mapping[str, Any]) -> PoolingSettings | None:
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    modules = _read(source, "modules.json", list[_Module], absent="[]")
    if not (modules or classifies):
        return None
    model = _read(source, "config_sentence_transformers.json", _Model)
    if model.default_prompt_name not in (None, *model.prompts):
        raise _unusable(source, f"it has no prompt {model.default_prompt_name!r}, its default")
    transformer = _read(source, "sentence_bert_config.json", _Transformer)
    if transformer.processing_kwargs or "message" in transformer.modality_config:
        raise _unusable(source, "its inputs go through a chat template or processing_kwargs")
    longest = _read(source, "tokenizer_config.json", _Tokenizer).model_max_length
    common: dict[str, Any] = {
        "max_length": transformer.max_seq_length or (longest and int(longest)),
        "lower_case": transformer.do_lower_case,
        "prompts": {name: text or "" for name, text in model.prompts.items()},
        "default_prompt_name": model.default_prompt_name,
    }
    kinds = [module.kind for module in modules]
    if classifies and kinds in ([], ["Transformer"]):
        activation = _score_activation(source, config, model)
        return PoolingSettings(task="score", modes=("cls",), activation=activation, **common)

    normalizes = kinds[-1] == "Normalize"
    dense = modules[2 : len(modules) - normalizes]
    if kinds[:2] != ["Transformer", "Pooling"] or any(each.kind != "Dense" for each in dense):
        raise _unusable(
            source,
            f"its modules are {', '.join(kinds)}, and must be Transformer, Pooling, any Dense, "
            "and perhaps Normalize",
        )
    name = f"{modules[1].path}/config.json"
    pooling, switches = _read(source, name, _Pooling, None), _read(source, name, dict[str, Any])
    modes = pooling.pooling_mode or [m for key, m in _MODE_SWITCHES.items() if switches.get(key)]
    return PoolingSettings(
        modes=(modes,) if isinstance(modes, str) else tuple(modes or ["mean"]),
        dense=[_read_dense(source, module.path) for module in dense],
        activation="normalize" if normalizes else None,
        dimensions=model.truncate_dim,
        include_prompt=pooling.include_prompt,
        **common,
    )


def _score_activation(
    source: Source, config: Mapping[str, Any], model: _Model
) -> Literal["sigmoid"] | None:
    num_labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if num_labels != 1:
        raise _unusable(source, f"it has {num_labels} labels, and a cross-encoder has one")
    named = (
        model.activation_fn
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return _activation(source, named or "Sigmoid", _SCORE_ACTIVATIONS)


def _activation(source: Source, path: str, known: Mapping[str, T]) -> T:
    if (name := path.rpartition(".")[2]) not in known:
        raise _unusable(source, f"an activation is {path}, and must be one of {', '.join(known)}")
    return known[name]


def _read_dense(source: Source, folder: str) -> Dense:
    config = _read(source, f"{folder}/config.json", _Dense, None)
    names = [f"{folder}/{file}" for file in ("model.safetensors", "pytorch_model.bin")]
    stored = next((name for name in names if name in source.files), None)
    tensors = load_tensors(*source.fetch(stored)) if stored else {}
    weight, bias = tensors.get("linear.weight", torch.empty(0)), tensors.get("linear.bias")
    if config.use_residual:
        raise _unusable(source, f"{folder} has a residual connection")
    if weight.dim() != 2 or (config.bias and (bias is None or bias.shape != weight.shape[:1])):
        raise _unusable(source, f"the weights of {folder} are missing or do not match its config")
    activation = _activation(source, config.activation_function, _DENSE_ACTIVATIONS)
    return Dense(Linear((DenseWeight(weight),), bias), activation)


def _read(source: Source, name: str, kind: type[T], absent: str | None = "{}") -> T:
    text = read_text(source, name) if name in source.files else absent
    if text is None:
        raise _unusable(source, f"it lacks {name}, which modules.json names")
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise _unusable(source, f"{name} is not valid ({error})") from None


def _unusable(source: Source, cause: str) -> CheckpointError:
    return CheckpointError(f"{source.name} cannot be used to embed or to score: {cause}")
