"""`--quantization` on a checkpoint whose weights are dense."""

from collections.abc import Callable

from torch import Tensor

from hotshoe.spec import CheckpointError, DenseWeight, QuantizedWeight, QuantizingOverlay, Weight
from hotshoe_quant import rounding
from hotshoe_quant.importance import column_importance

_PLAIN: dict[str, Callable[[Tensor], QuantizedWeight]] = {
    "int8": rounding.to_int8,
    "fp8": rounding.to_fp8,
}
_SEARCHING: dict[str, Callable[[Tensor, Tensor | None], QuantizedWeight]] = {
    "int4": rounding.to_int4,
    "nf4": rounding.to_nf4,
}
METHODS = _PLAIN | _SEARCHING
_ROUTER = ".gate.weight"
"""It is small, and its rounding would send tokens to other experts."""


class QuantizedAtLoad(QuantizingOverlay):
    def prepare(self, name: str, part: Weight) -> Weight:
        if name.endswith(_ROUTER):
            return part
        if not isinstance(part, DenseWeight) or part.tensor.element_size() == 1:
            raise CheckpointError(
                f"{name} is already quantized, and quantizing it again would add to its error: "
                "drop --quantization, or start from the unquantized model"
            )
        matrix = part.tensor
        if matrix.dim() != 2 or not matrix.numel() or not matrix.is_floating_point():
            return part  # Core refuses it, with what the config calls for.
        weight = self._quantize(name, matrix)
        if not weight.scales.values.isfinite().all():
            raise CheckpointError(f"{name} holds NaN or infinity: download the model again")
        return weight

    def _quantize(self, name: str, matrix: Tensor) -> QuantizedWeight:
        # The embedding and the output head, which lose the most to coarse rounding, are the
        # matrices outside the numbered layers.
        in_a_layer = any(word.isdigit() for word in name.split("."))
        method = str(self.quantization) if in_a_layer else "int8"
        if method in _PLAIN:
            return _PLAIN[method](matrix)
        return _SEARCHING[method](matrix, column_importance(self.base, name, matrix.shape[1]))
