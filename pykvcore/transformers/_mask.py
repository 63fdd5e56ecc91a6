"""Turns transformers' description of a mask into what the kernels take, without building the mask."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils

from pykvcore.transformers._placeholder import Placeholder


@dataclass(eq=False)
class Mask(Placeholder):
    """`real` is `[batch, key]`, and false for padding. Without it, no key is padding."""

    real: torch.Tensor | None
    causal: bool
    window: int | None

    refusal = 'this model computes with its mask, which attn_implementation="pykvcore" never builds'

    def __getitem__(self, index: Any) -> Any:
        """Layers that compute only the last queries take `mask[:, :, -n:, :]`, which means the same here."""
        match index:
            case (batch, head, slice(stop=None, step=None), keys) if batch == head == keys == slice(None):
                return self
        return super().__getitem__(index)


def _same_rule(one: Any, other: Any) -> bool:
    """Whether two mask functions, which transformers composes from closures, were composed alike."""
    if isinstance(one, FunctionType) and isinstance(other, FunctionType):
        captured = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (one, other))
        return one.__code__ is other.__code__ and _same_rule(*captured)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_rule, one, other))
    return isinstance(one, int) and one == other


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Mask:
    """transformers calls this once in a forward pass for each kind of layer."""
    causal = mask_function is not masking_utils.bidirectional_mask_function
    if not causal or mask_function is masking_utils.causal_mask_function:
        window = None
    elif local_size and _same_rule(
        mask_function, masking_utils.sliding_window_causal_mask_function(local_size)
    ):
        window = local_size
    else:
        raise ValueError(
            'attention "pykvcore" takes causal, sliding-window and bidirectional masks; this model or input '
            "asks for another, as chunked attention, packed sequences and image spans do"
        )

    stop = kv_offset + kv_length
    if causal and (isinstance(q_offset, torch.Tensor) or q_offset + q_length != stop):
        raise ValueError(
            'attention "pykvcore" needs the queries to be the last of the keys, which rules out a static '
            f"cache; got {q_length} queries from position {q_offset}, and {stop} keys"
        )
    if attention_mask is None:
        return Mask(None, causal, window)
    if attention_mask.shape != (batch_size, stop):
        raise ValueError(
            f'attention "pykvcore": attention_mask must cover the cached and the new tokens, with the shape '
            f"{(batch_size, stop)}; got {tuple(attention_mask.shape)}"
        )
    return Mask(attention_mask[:, kv_offset:], causal, window)
