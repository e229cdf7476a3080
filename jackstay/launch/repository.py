"""A model repository as Triton will read it, whether or not jackstay wrote it."""

from dataclasses import dataclass
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from jackstay.config import SETTINGS_FILE, Deployment
from jackstay.errors import SetupError
from jackstay.models.progress import report
from jackstay.repository.placeholders import find_placeholders
from jackstay.repository.templates import parse_config
from jackstay.types import INPUTS, MODEL_NAMES, OUTPUTS, TOKEN_MODEL_NAME

# Between quotes, any other placeholder of NVIDIA's templates stands for a default.
_NEEDED = {
    "triton_backend": "Triton cannot choose a backend",
    "engine_dir": "the engine cannot be found",
    "batching_strategy": "the engine cannot be loaded",
    "guided_decoding_backend": "guides would silently be off",
}


@dataclass(frozen=True)
class Repository:
    path: Path
    deployment: Deployment | None
    configs: list[ModelConfig]

    @classmethod
    def read(cls, path: Path) -> "Repository":
        """Refuses one that cannot load, or that would drop guides without a word."""
        path = path.absolute()
        if not (files := sorted(path.glob("*/config.pbtxt"))):
            raise SetupError(
                f"{path} is no model repository: it has no */config.pbtxt. "
                "`jackstay repo MODEL --output DIR` writes one."
            )
        deployment = Deployment.read(path) if (path / SETTINGS_FILE).exists() else None
        configs, faults = [], []
        for file in files:
            try:
                configs.append(_read_config(file))
            except SetupError as fault:
                faults.append(str(fault))
        if faults:
            raise SetupError("\n".join(["The model repository is not ready to launch.", *faults]))
        return cls(path, deployment, configs)

    @property
    def has_other_models(self) -> bool:
        """Whether it holds models that jackstay did not write."""
        ours = {*MODEL_NAMES, TOKEN_MODEL_NAME} if self.deployment else set()
        return any(config.name not in ours for config in self.configs)

    @property
    def lacks_tensors(self) -> bool:
        """Whether an earlier jackstay wrote it, whose models had fewer inputs and outputs."""
        return self.deployment is not None and any(
            {*INPUTS, *OUTPUTS} - {tensor.name for tensor in (*config.input, *config.output)}
            for config in self.configs
            if config.name in MODEL_NAMES
        )

    @property
    def engine_config(self) -> ModelConfig | None:
        """Of the model that loads a TensorRT engine in NVIDIA's way."""
        return next((c for c in self.configs if parameter(c, "gpt_model_path")), None)


def parameter(config: ModelConfig, key: str) -> str:
    return config.parameters[key].string_value if key in config.parameters else ""


def _read_config(file: Path) -> ModelConfig:
    try:
        text = file.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot read {file}: {error}") from error
    placeholders = find_placeholders(text)
    needed = dict(_NEEDED)
    config = parse_config(text, file) if all(found.is_quoted for found in placeholders) else None
    if config and config.backend == "tensorrtllm":
        needed["xgrammar_tokenizer_info_path"] = "guides would silently be off"
    if config and config.backend == "python":
        needed["tokenizer_dir"] = "the tokenizer cannot be found"
    faults = [
        f"{file}:{line}: ${{{name}}} is not filled in, so "
        f"{needed[name] if is_quoted else 'Triton cannot read the file'}"
        for name, line, is_quoted in placeholders
        if not is_quoted or name in needed
    ]
    if faults or not config:
        raise SetupError("\n".join(faults))
    if parameter(config, "gpt_model_path"):
        _check_guides(config, file)
    return config


def _check_guides(config: ModelConfig, file: Path) -> None:
    engine = parameter(config, "guided_decoding_backend")
    tokenizer_info = parameter(config, "xgrammar_tokenizer_info_path")
    if not engine:
        report(f"Warning: {file} sets no guided_decoding_backend, so guides are off.")
    elif engine != "xgrammar":
        raise SetupError(
            f"{file}: guided_decoding_backend is {engine!r}; engines have only xgrammar"
        )
    elif config.backend == "tensorrtllm" and not Path(tokenizer_info).is_file():
        raise SetupError(
            f"{file}: xgrammar_tokenizer_info_path, {tokenizer_info!r}, is no file, and guides "
            "need one. generate_xgrammar_tokenizer_info.py writes it"
        )
