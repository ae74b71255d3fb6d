"""How much an error in each column of a matrix costs, told from the checkpoint alone.

A few channels of the hidden state are tens of times larger than the rest, so rounding errors in
their columns make much of a layer's error. Training leaves a mark of them: V and the up
projection, whose results go on unsquashed, shrink those columns to make up for their size.
"""

import torch
from torch import Tensor

from hotshoe.spec import Checkpoint

# For each layer: one with the same input, and the power of its columns' energy that the input's
# falls with. The powers are fitted to SmolLM2-360M's activations.
_WITNESSES = {
    **{f".self_attn.{x}_proj.weight": (".self_attn.v_proj.weight", 2) for x in "qkv"},
    **{f".mlp.{x}_proj.weight": (".mlp.up_proj.weight", 4) for x in ("gate", "up")},
}
_BOUNDS = 0.5, 1000
"""A column that is wrongly thought idle would be clipped, so none counts for much under 1."""
_MOST_ROWS = 1024


def column_importance(checkpoint: Checkpoint, name: str, num_inputs: int) -> Tensor | None:
    """float32 [inputs], with a median of 1. None if the checkpoint does not tell.

    Ranks divide these layers by rows, and each reads the same rows of the witness.
    """
    ending = next(filter(name.endswith, _WITNESSES), None)
    if not ending:
        return None
    witness_ending, power = _WITNESSES[ending]
    witness_name = name.removesuffix(ending) + witness_ending
    if witness_name not in checkpoint.names:
        return None
    witness = checkpoint.unprepared.weight(witness_name)
    if witness.shape[1:] != (num_inputs,):
        return None
    rows = witness.select_rows(slice(None, None, witness.shape[0] // _MOST_ROWS + 1))
    # Only a sum over adjacent elements is in the same order on any number of threads.
    energy = rows.dequantize(torch.float32).T.contiguous().square().sum(1)
    return (energy.median() / energy).pow(power).nan_to_num(1).clamp(*_BOUNDS)
