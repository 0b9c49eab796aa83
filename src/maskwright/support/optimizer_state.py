"""Loading an optimizer's state that another device has written."""

from collections.abc import Mapping
from typing import Any


def load_optimizer_state(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Each moment gets the memory layout of its weight. A fused optimizer pairs the two by their places in memory."""
    from torch import Tensor

    optimizer.load_state_dict(state)
    for weight, moments in optimizer.state.items():
        for name, moment in moments.items():
            is_like_weight = isinstance(moment, Tensor) and not moment.is_sparse and moment.shape == weight.shape
            if is_like_weight and moment.stride() != weight.stride():
                moments[name] = moment.new_empty_strided(weight.shape, weight.stride()).copy_(moment)
