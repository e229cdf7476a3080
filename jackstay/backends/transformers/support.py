"""What a model's config tells of whether this backend can run it. Imports no torch."""

from typing import Any

from jackstay.errors import SetupError

_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
_STATE_SPACE_KEYS = ("state_size", "mamba_d_state", "ssm_state_size")


def check_config(config: dict[str, Any]) -> None:
    """The refusals that need no weights. More come when the model is loaded."""
    name = config.get("model_type")
    if config.get("is_encoder_decoder"):
        raise unsupported(name, "it is an encoder-decoder model")
    if any(config.get(key) for key in _STATE_SPACE_KEYS):
        raise unsupported(name, "it has state-space layers")
    if others := set(config.get("layer_types") or ()) - _LAYER_TYPES:
        raise unsupported(name, f"it has layers of type {', '.join(sorted(others))}")


def find_context_limit(config: dict[str, Any]) -> int | None:
    """Where LongRoPE changes its frequencies, which transformers does for a whole batch at once."""
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    is_long_rope = rope.get("rope_type", rope.get("type")) in ("longrope", "su")
    return rope.get("original_max_position_embeddings") if is_long_rope else None


def unsupported(model_type: str | None, reason: str) -> SetupError:
    return SetupError(
        f"The transformers backend cannot run the model type {model_type!r}: {reason}. It runs "
        "decoders whose layers keep nothing but the keys and values of causal attention."
    )
