"""A Hugging Face checkpoint to a TensorRT-LLM one, with nothing but the installed package.

Builds run this module in a process of its own: importing TensorRT-LLM starts MPI and CUDA, and
the weights' memory must be free again for `trtllm-build`.
"""

import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cyclopts import App, Parameter
from pydantic import BaseModel, PositiveInt

from jackstay.config import Dtype, Quantization
from jackstay.errors import SetupError
from jackstay.models.checkpoint import Checkpoint
from jackstay.models.files import read_json

_ALGORITHMS = {"int8": "W8A16", "int4": "W4A16", "fp8": "FP8", "awq": "W4A16_AWQ"}
# TensorRT-LLM takes a model for one of these families if its folder's path holds the name.
_FAMILY_NAMES = re.compile("llava|vila|exaone", re.IGNORECASE)


@Parameter(name="*")
class Conversion(BaseModel):
    """None leaves a setting to TensorRT-LLM."""

    dtype: Dtype = "auto"
    quantization: Quantization = "none"
    fp8_kv_cache: bool = False
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    group_size: PositiveInt | None = None
    calibration_dataset: str | None = None
    calibration_samples: int | None = None
    calibration_seq_len: PositiveInt | None = None
    parallel_embedding: bool | None = None
    load_on_cpu: bool = True
    workers: PositiveInt = 1

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def needs_calibration(self) -> bool:
        return self.quantization in ("fp8", "awq") or self.fp8_kv_cache


def convert_checkpoint(checkpoint: Checkpoint, output_dir: Path, conversion: Conversion) -> None:
    """Write `config.json` and one `rank{N}.safetensors` per rank."""
    from tensorrt_llm.llmapi import QuantAlgo, QuantConfig
    from tensorrt_llm.mapping import Mapping

    def settings(rank: int) -> dict[str, Any]:
        algorithm = _ALGORITHMS.get(conversion.quantization)
        quantization = _without_none(
            quant_algo=getattr(QuantAlgo, algorithm) if algorithm else None,
            kv_cache_quant_algo=QuantAlgo.FP8 if conversion.fp8_kv_cache else None,
            group_size=conversion.group_size,
        )
        return _without_none(
            dtype=conversion.dtype,
            mapping=Mapping(
                world_size=conversion.world_size,
                rank=rank,
                tp_size=conversion.tensor_parallel,
                pp_size=conversion.pipeline_parallel,
            ),
            quant_config=QuantConfig(**quantization),
            trust_remote_code=checkpoint.trust_remote_code,
            use_parallel_embedding=conversion.parallel_embedding,
        )

    def convert_rank(rank: int) -> None:
        model = converter.from_hugging_face(
            source, load_model_on_cpu=conversion.load_on_cpu, **settings(rank)
        )
        model.save_checkpoint(str(output_dir), save_config=rank == 0)

    with _staged(checkpoint) as source:
        if (converter := _find_converter(checkpoint, source)) is None:
            raise SetupError(f"TensorRT-LLM has no engine for {checkpoint.architecture}.")
        _clear(output_dir)
        if conversion.needs_calibration:
            calibration = _without_none(
                calib_dataset=conversion.calibration_dataset,
                calib_batches=conversion.calibration_samples,
                calib_max_seq_length=conversion.calibration_seq_len,
            )
            converter.quantize(source, str(output_dir), **settings(0), **calibration)
        elif conversion.workers == 1:
            for rank in range(conversion.world_size):
                convert_rank(rank)
        else:
            with ThreadPoolExecutor(conversion.workers) as pool:
                list(pool.map(convert_rank, range(conversion.world_size)))


def _find_converter(checkpoint: Checkpoint, source: str) -> Any:
    """The model's class in TensorRT-LLM, or None."""
    from tensorrt_llm.models.automodel import AutoModelForCausalLM

    try:
        converter = AutoModelForCausalLM.get_trtllm_model_class(
            source, trust_remote_code=checkpoint.trust_remote_code
        )
    except NotImplementedError:
        return None
    except ValueError as error:  # transformers does not know the model type
        if "auto_map" in checkpoint.config and not checkpoint.trust_remote_code:
            raise checkpoint.remote_code_error() from error
        return None
    return converter if hasattr(converter, "from_hugging_face") else None


@contextmanager
def _staged(checkpoint: Checkpoint) -> Iterator[str]:
    """The model's folder, or a view of it where TensorRT-LLM would misread the original."""
    model_type = checkpoint.config.get("model_type") or "model"
    if checkpoint.is_safe_to_convert and not _FAMILY_NAMES.search(
        f"{checkpoint.folder} {model_type}"
    ):
        yield str(checkpoint.folder)
        return
    with TemporaryDirectory(prefix="jackstay-", dir="/tmp") as parent:
        folder = Path(parent, re.sub(r"\W", "_", model_type))
        checkpoint.link_into(folder)
        yield str(folder)


def _clear(output_dir: Path) -> None:
    """Delete an earlier conversion, whose extra ranks would be taken for part of this one."""
    config = output_dir / "config.json"
    if config.exists() and "mapping" not in read_json(config):
        raise SetupError(f"{config} is not a converted checkpoint's. Choose another output folder.")
    output_dir.mkdir(parents=True, exist_ok=True)
    for file in (config, *output_dir.glob("rank[0-9]*.safetensors")):
        file.unlink(missing_ok=True)


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


app = App()
_DEFAULTS = Conversion()


@app.command
def run(
    folder: Path,
    output_dir: Path,
    *,
    trust_remote_code: bool = False,
    conversion: Conversion = _DEFAULTS,
) -> None:
    checkpoint = Checkpoint(folder.name, folder, trust_remote_code=trust_remote_code)
    convert_checkpoint(checkpoint, output_dir, conversion)


@app.command
def probe(folder: Path, *, trust_remote_code: bool = False) -> None:
    """Print whether the installed package can convert this architecture."""
    checkpoint = Checkpoint(folder.name, folder, trust_remote_code=trust_remote_code)
    try:
        with _staged(checkpoint) as source:
            print(f"\nverdict: {'yes' if _find_converter(checkpoint, source) else 'no'}")
    except SetupError:
        print("\nverdict: needs-code")


if __name__ == "__main__":
    try:
        app()
    except SetupError as error:
        sys.exit(f"error: {error}")
