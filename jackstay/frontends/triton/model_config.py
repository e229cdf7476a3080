"""Bringing the config of a stored repository up to date, as Triton loads it."""

from typing import TYPE_CHECKING, Any

from jackstay.types import INPUTS, OUTPUTS, Tensor, config_type

if TYPE_CHECKING:
    from triton_python_backend_utils import ModelConfig


def add_missing_tensors(config: "ModelConfig") -> "ModelConfig":
    """A model's `auto_complete_config`: adds the tensors that came after its config.pbtxt."""
    # The config's own `add_input` cannot allow ragged batches. This dict is not a copy.
    fields = config.as_dict()
    optional = {"optional": True, "allow_ragged_batch": True}
    for kind, tensors, extra in (("input", INPUTS, optional), ("output", OUTPUTS, {})):
        declared = {tensor["name"] for tensor in fields[kind]}
        fields[kind] += [
            _declare(name, tensor) | extra
            for name, tensor in tensors.items()
            if name not in declared
        ]
    return config


def _declare(name: str, tensor: Tensor) -> dict[str, Any]:
    return {"name": name, "data_type": config_type(tensor.datatype), "dims": list(tensor.dims)}
