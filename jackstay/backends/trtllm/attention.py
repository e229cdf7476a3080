"""Sliding attention windows. An engine does not record them, and must be told when it loads."""

from pathlib import Path

from jackstay.models.checkpoint import Checkpoint


def read_attention_windows(checkpoint_dir: Path, max_seq_len: int) -> list[int] | None:
    """The tokens that each layer attends to. None if every layer sees a whole sequence."""
    from transformers import CONFIG_MAPPING, AutoConfig

    config = Checkpoint(checkpoint_dir.name, checkpoint_dir).text_config
    if config.get("model_type") in CONFIG_MAPPING:
        # Its class fills in what config.json leaves out, such as which of Gemma's layers slide.
        config = AutoConfig.for_model(**config).to_dict()
    window = config.get("sliding_window") or max_seq_len
    kinds = config.get("layer_types") or ["sliding_attention"]
    windows = [window if kind == "sliding_attention" else max_seq_len for kind in kinds]
    return windows if min(windows) < max_seq_len else None
