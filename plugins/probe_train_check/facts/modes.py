"""Training and evaluation mode: which layers and functions depend on it."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from probe_runner.observing import FunctionCall
from probe_train_check.facts.marks import argument

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout dropout_"

# For each function that drops values: where its rate is, and its switch if it has one.
DROPPING: dict[str, tuple[tuple[int, str], tuple[int, str] | None]] = {
    **dict.fromkeys(_DROPOUTS.split(), ((1, "p"), (2, "training"))),
    "scaled_dot_product_attention": ((4, "dropout_p"), None),
    "multi_head_attention_forward": ((10, "dropout_p"), (13, "training")),
}


def drop_rate(call: FunctionCall) -> float:
    return argument(call, *DROPPING[call.op][0]) or 0.0


def drops(call: FunctionCall) -> bool:
    switch = DROPPING[call.op][1]
    is_on = switch is None or argument(call, *switch, call.kwargs.get("train"))
    return bool(drop_rate(call) and is_on)


def depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, _DropoutNd):
        return layer.p > 0
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0 and getattr(layer, "num_layers", 2) > 1
    return isinstance(layer, _BatchNorm) and layer.track_running_stats


def is_frozen_batch_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and layer.affine and not layer.weight.requires_grad


def always_mixes_samples(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and not layer.track_running_stats
