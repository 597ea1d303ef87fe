"""Which part of a model a weight belongs to. `embeddings` is the token embeddings and the head."""

from torch import nn

from ..recipe.model_config import Part
from .names import plain_name, unwrap

# What transformers calls them. A projector may lie inside its tower, as Qwen's does. Sound counts as `vision`.
TOWERS = frozenset({"visual", "vision_model", "vision_tower", "vision_encoder", "image_tower", "audio_tower"})
PROJECTORS = frozenset(
    {"merger", "deepstack_merger_list", "connector", "multi_modal_projector", "mm_projector", "embed_vision"}
    | {"embed_audio"}
)


def part_of_module(model: nn.Module, name: str) -> Part:
    """`name` is a module's or a parameter's, with or without PEFT's prefix."""
    path = plain_name(name).split(".")
    if PROJECTORS.intersection(path):
        return "projector"
    if TOWERS.intersection(path):
        return "vision"
    module: object = unwrap(model)
    ends = [_ask(module, "get_input_embeddings"), _ask(module, "get_output_embeddings")]
    for step in path:
        module = getattr(module, step, None)
        if module is None:
            break
        if isinstance(module, nn.Embedding) or any(module is end for end in ends):
            return "embeddings"
    return "language"


def parts_of(model: nn.Module) -> dict[str, Part]:
    """The part of each of `model.named_parameters()`."""
    return {name: part_of_module(model, name) for name, _ in model.named_parameters()}


def _ask(model: object, getter: str) -> nn.Module | None:
    try:
        return getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None
