"""Checkpoint conversion. Each rank holds a share of the tensors, so an engine needs them all."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches numpy bfloat16.
import standin_machine as machine
from safetensors.numpy import load_file, save_file

from ..llmapi import QuantAlgo, QuantConfig
from ..mapping import Mapping

FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Phi3", "Gemma2", "Granite")
WEIGHT_ONLY = (None, QuantAlgo.W8A16, QuantAlgo.W4A16)
SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


class PretrainedModel:
    def __init__(self, folder, dtype, mapping, quant_config):
        if not isinstance(folder, str):
            raise AssertionError("hf_model_or_dir must be a str")
        if any(word in folder for word in ("llava", "vila", "exaone")):
            raise KeyError("language_model.model.embed_tokens.weight")
        self.folder = Path(folder)
        self.mapping = mapping or Mapping()
        self.quant_config = quant_config or QuantConfig()
        self.source = json.loads((self.folder / "config.json").read_text())
        if dtype == "auto":
            dtype = self.source.get("dtype") or self.source.get("torch_dtype") or "float16"
            dtype = "float16" if dtype == "float32" else dtype
        if dtype not in ("float16", "bfloat16", "float32"):
            raise ValueError(f"Unsupported dtype: {dtype}")
        self.dtype = dtype
        if self.source["num_attention_heads"] % self.mapping.tp_size:
            raise AssertionError("num_attention_heads must be divisible by tp_size")

    @classmethod
    def from_hugging_face(
        cls,
        hf_model_or_dir,
        dtype="auto",
        mapping=None,
        quant_config=None,
        *,
        load_model_on_cpu=False,
        use_parallel_embedding=False,
        trust_remote_code=False,
    ):
        model = cls(hf_model_or_dir, dtype, mapping, quant_config)
        if model.quant_config.quant_algo not in WEIGHT_ONLY:
            raise KeyError("activation_scaling_factor: this quantization needs calibration")
        model._record("convert", trust_remote_code=trust_remote_code)
        return model

    @classmethod
    def quantize(
        cls,
        hf_model_dir,
        output_dir,
        dtype="auto",
        mapping=None,
        quant_config=None,
        *,
        device="cuda",
        calib_dataset="cnn_dailymail",
        calib_batches=512,
        calib_batch_size=1,
        calib_max_seq_length=512,
        random_seed=1234,
        tokenizer_max_seq_length=2048,
        use_parallel_embedding=False,
        trust_remote_code=False,
    ):
        model = cls(hf_model_dir, dtype, mapping, quant_config)
        if model.quant_config.quant_algo in WEIGHT_ONLY:
            raise ValueError("The quant_config does not require calibration")
        model._record("quantize", calib_dataset=calib_dataset, calib_batches=calib_batches)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        for rank in range(model.mapping.world_size):
            model._save(Path(output_dir), rank, save_config=True)

    def save_checkpoint(self, output_dir, save_config=True):
        self._save(Path(output_dir), self.mapping.rank, save_config)

    def _save(self, folder, rank, save_config):
        tensors = {}
        for shard in self.folder.glob("*.safetensors"):
            tensors |= load_file(shard)
        if not tensors:
            raise FileNotFoundError(f"No weights in {self.folder}")
        names = sorted(tensors)[rank :: self.mapping.world_size]
        share = {name: tensors[name].astype(self.dtype) for name in names}
        metadata = {"rank": str(rank), "dtype": self.dtype}
        save_file(share, folder / f"rank{rank}.safetensors", metadata)
        if save_config:
            (folder / "config.json").write_text(json.dumps(self._describe(), indent=4))

    def _describe(self):
        return {
            **{key: self.source[key] for key in SHAPE_KEYS},
            "architecture": self.source["architectures"][0],
            "dtype": self.dtype,
            "logits_dtype": "float32",
            "head_size": self.source["hidden_size"] // self.source["num_attention_heads"],
            "mapping": {key: size for key, size in vars(self.mapping).items() if key != "rank"},
            "quantization": vars(self.quant_config),
            "standin_source_config": self.source,
        }

    def _record(self, kind, **facts):
        settings = vars(self.mapping) | vars(self.quant_config)
        machine.record(kind, model=self.folder, dtype=self.dtype, **settings, **facts)


class AutoModelForCausalLM:
    @staticmethod
    def get_trtllm_model_class(hf_model_or_dir, trust_remote_code=False):
        config = Path(hf_model_or_dir, "config.json")
        if not config.exists():
            raise AssertionError("Please provide a Hugging Face model as the input to the LLM API.")
        architecture = json.loads(config.read_text())["architectures"][0]
        if architecture.removesuffix("ForCausalLM") not in FAMILIES:
            raise NotImplementedError(
                f"The given huggingface model architecture {architecture} is not supported in "
                "TRT-LLM yet"
            )
        return PretrainedModel

    @staticmethod
    def from_hugging_face(hf_model_or_dir, dtype="auto", mapping=None, quant_config=None, **kwargs):
        cls = AutoModelForCausalLM.get_trtllm_model_class(hf_model_or_dir)
        return cls.from_hugging_face(hf_model_or_dir, dtype, mapping, quant_config, **kwargs)
