"""A base model and its adapter as one ordinary checkpoint, which every backend can load."""

import json
import shutil
from pathlib import Path
from typing import Any

from jackstay.errors import SetupError
from jackstay.extras import require_packages
from jackstay.models import files
from jackstay.models.adapter import Adapter
from jackstay.models.cache import Recipe, build_once
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.progress import report

_FORMAT = 1


def plan_merge(base: Checkpoint, adapter: Adapter) -> Recipe:
    settings = {"format": _FORMAT, "adapter": adapter.revision, "code": base.trust_remote_code}
    return Recipe(kind="merged", model=base.name, revision=base.revision, settings=settings)


def require_merger() -> None:
    require_packages(("peft", "torch"), "transformers", "Merging an adapter")


def merge_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """From the build cache. The weights are float32: 16 bits would round small changes away."""

    def make(output: Path, scratch: Path) -> None:
        report(f"Merging the adapter {base.name} into its base model")
        # In a view without the adapter's files, or transformers would apply them as well.
        base.link_into(scratch / "base")
        try:
            model = _load_merged(scratch / "base", adapter, base.trust_remote_code)
        except (ValueError, TypeError, RuntimeError, NotImplementedError) as error:
            raise _misfit(adapter, str(error)) from error
        model.save_pretrained(output)
        _keep_dtype(base, output / "config.json")
        _copy_metadata(base, adapter, output)

    folder = build_once(plan_merge(base, adapter), make)
    return Checkpoint(base.name, folder, trust_remote_code=base.trust_remote_code)


def _load_merged(base_dir: Path, adapter: Adapter, trust_remote_code: bool) -> Any:
    import torch
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(
        base_dir, dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    if adapter.tokenizer_files:
        num_tokens = len(AutoTokenizer.from_pretrained(adapter.folder, trust_remote_code=False))
        if num_tokens > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(num_tokens, mean_resizing=False)

    adapted = PeftModel(model, PeftConfig.from_pretrained(str(adapter.folder)))
    loaded = adapted.load_adapter(str(adapter.folder), "default", torch_device="cpu")
    # peft would go on without these weights, and the base model would answer. Other unused keys
    # are spare copies of the embeddings, which peft itself saves.
    unused = [key for key in loaded.unexpected_keys if "lora_" in key]
    if unmatched := [*unused, *loaded.missing_keys]:
        raise _misfit(adapter, f"{unmatched[0]} is in only one of them")

    _untie_parameters(adapted)
    merged = adapted.merge_and_unload(safe_merge=True)
    embeddings, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    merged.config.tie_word_embeddings = torch.equal(embeddings.weight, head.weight)
    if merged.config.tie_word_embeddings:
        head.weight = embeddings.weight
    return merged


def _untie_parameters(model: Any) -> None:
    """Else a change to the output layer would also change the embeddings that share its matrix."""
    import torch

    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) in seen:
                setattr(module, name, torch.nn.Parameter(parameter.detach().clone()))
            seen.add(id(parameter))


def _keep_dtype(base: Checkpoint, path: Path) -> None:
    """Backends take their default precision from the config, which must stay the base model's."""
    config = files.read_json(path)
    config["dtype"] = base.text_config.get("dtype") or base.text_config.get("torch_dtype")
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _copy_metadata(base: Checkpoint, adapter: Adapter, output: Path) -> None:
    replaced = files.select_tokenizer(base.metadata_files) if adapter.tokenizer_files else []
    sources = {name: base.folder for name in base.metadata_files if name not in replaced}
    sources |= dict.fromkeys(adapter.tokenizer_files, adapter.folder)
    del sources["config.json"]
    for name, folder in sources.items():
        (output / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, output / name)


def _misfit(adapter: Adapter, cause: str) -> SetupError:
    return SetupError(
        f"The adapter in {adapter.folder} cannot be merged into its base model: {cause[:500]}"
    )
