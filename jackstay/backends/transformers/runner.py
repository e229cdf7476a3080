"""Runs one of transformers' models: owns it and the KV cache's memory."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from jackstay.backends.options import refuse_options
from jackstay.backends.transformers.attention import (
    BLOCK_SIZE,
    IMPLEMENTATION,
    PagedBatch,
    UnsupportedAttentionError,
)
from jackstay.backends.transformers.devices import choose_device
from jackstay.backends.transformers.sampling import sample_on_device
from jackstay.backends.transformers.support import check_config, unsupported
from jackstay.config import Deployment
from jackstay.engine.blocks import BlockTable, count_fitting_blocks
from jackstay.engine.runner import Sample, sample_on_host
from jackstay.engine.sampler import SamplePoint
from jackstay.engine.sequence import Chunk, Sequence
from jackstay.errors import SetupError


def load_runner(deployment: Deployment) -> "TransformersRunner":
    device = choose_device(deployment.cpu.device)
    if device.type == "cuda":
        refuse_options(deployment.cpu, ["kv_cache_mib"], "on CUDA, use --kv-cache-fraction")
    else:
        refuse_options(deployment.gpu, ["kv_cache_fraction"], "it is for CUDA; use --kv-cache-mib")
    if deployment.cpu.threads:
        torch.set_num_threads(deployment.cpu.threads)
    return TransformersRunner(_load_model(deployment, device), deployment)


def _load_model(deployment: Deployment, device: torch.device) -> Any:
    folder, trust = deployment.checkpoint_dir, deployment.trust_remote_code
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        check_config(config.get_text_config().to_dict())  # Now with what its class derives.
        dtype = deployment.dtype
        if dtype == "auto" and device.type == "cpu" and not hasattr(config, "quantization_config"):
            dtype = "float32"  # Most processors only emulate 16-bit arithmetic.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            trust_remote_code=trust,
            output_loading_info=True,
        )
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot load {deployment.model}: {reason}") from error
    if missing := sorted(report["missing_keys"]):  # transformers has filled them at random.
        raise SetupError(f"{deployment.model} lacks {len(missing)} weights, such as {missing[0]}.")
    return model


class TransformersRunner:
    block_size = BLOCK_SIZE

    def __init__(self, model: Any, deployment: Deployment) -> None:
        """From now on, the model's attention is ours."""
        self._model = model
        self._layers: list[Tensor] = []
        self.samples_on_device = model.device.type != "cpu"
        self.max_step_tokens = 256 if model.device.type == "cpu" else 1024
        self.num_logits = self._plug_in()

        blocks = [layer[0] for layer in self._layers]
        self.num_blocks = self._count_blocks(sum(block.nbytes for block in blocks), deployment)
        widths = [block.numel() for block in blocks]
        self._cache = blocks[0].new_zeros(self.num_blocks, sum(widths))
        parts = zip(self._cache.split(widths, dim=1), blocks, strict=True)
        self._layers = [part.unflatten(1, block.shape) for part, block in parts]

    def run(self, chunks: list[Chunk], points: list[SamplePoint]) -> list[Sample]:
        logits = self._forward(chunks)
        with torch.inference_mode():
            if self.samples_on_device:
                return sample_on_device(logits, points)
            return sample_on_host(logits.float().numpy(), points)

    def copy_block(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]

    def count_min_rows(self, num_chunks: int) -> int:
        return 1

    def warm_up(self) -> Iterator[None]:
        return iter(())  # Loading has run the model, and written to all of the cache.

    @torch.inference_mode()
    def _forward(self, chunks: list[Chunk]) -> Tensor:
        """The logits at the chunks' sample offsets."""
        batch = PagedBatch(chunks, self._layers, self._model.device)
        output = self._model(
            input_ids=batch.token_ids[None],
            position_ids=batch.positions[None],
            attention_mask=torch.ones_like(batch.token_ids[None]),
            logits_to_keep=batch.token_ids.new_tensor(batch.sample_rows),
            use_cache=False,
            paged_batch=batch,
        )
        return output.logits[0]

    def _plug_in(self) -> int:
        """Give the model paged attention, and check that this is enough. Returns `num_logits`."""
        model_type = self._model.config.model_type
        if self._model.is_backend_compatible():
            self._model.set_attn_implementation(IMPLEMENTATION)
        if self._model.config._attn_implementation != IMPLEMENTATION:
            raise unsupported(model_type, "it does not use transformers' attention interface")
        # Two sequences swap places in the batch. A model whose other layers mix rows, or that
        # takes a row's place for its position, then gives other logits.
        first, second = _make_chunk(0, [11, 12, 13]), _make_chunk(1, [14, 15, 16])
        try:
            self._forward([first])
            self._layers = [layer.repeat(2, 1, 1, 1) for layer in self._layers]
            before, after = self._forward([first, second]), self._forward([second, first])
        except UnsupportedAttentionError as error:
            raise unsupported(model_type, str(error)) from None
        except Exception as error:
            raise unsupported(model_type, f"a trial step failed with {error!r}") from error
        change = (before - after.roll(3, dims=0)).float().norm() / before.float().norm()
        tolerance = max(10 * torch.finfo(self._model.dtype).eps, 1e-3)
        if not self._layers or len(before) != 6 or change > tolerance:
            raise unsupported(model_type, "the sequences of a batch would change each other")
        return before.shape[1]

    def _count_blocks(self, block_bytes: int, deployment: Deployment) -> int:
        if self._model.device.type != "cuda":
            return count_fitting_blocks(deployment.cpu.kv_cache_mib, block_bytes)
        # torch keeps the memory of the largest step, with its drafts, so it will not count as free.
        num_chunks = 2 * self.max_step_tokens // BLOCK_SIZE
        self._forward([_make_chunk(0, [0] * BLOCK_SIZE)] * num_chunks)
        free_bytes, _ = torch.cuda.mem_get_info(self._model.device)
        num_fitting = int(free_bytes * deployment.gpu.kv_cache_fraction) // block_bytes
        if not num_fitting:
            raise SetupError(f"{deployment.model} leaves no GPU memory for a KV cache.")
        return min(
            num_fitting, deployment.max_batch_size * -(-deployment.max_seq_len // BLOCK_SIZE)
        )


def _make_chunk(block: int, tokens: list[int]) -> Chunk:
    """A whole sequence in one block, with a sample point after each token."""
    return Chunk(Sequence(tokens, table=BlockTable([block])), 0, tokens, list(range(len(tokens))))
