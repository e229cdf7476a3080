"""The bodies of Triton's `/generate` and `/infer`, to and from its gRPC messages.

Triton's docs define them, in docs/protocol/extension_generate.md and extension_binary_data.md.
"""

import struct
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from pydantic_core import from_json, to_json
from starlette.responses import Response
from tritonclient.grpc import service_pb2

from jackstay.core.validation import explain
from jackstay.errors import RequestError
from jackstay.frontends.http import Json, json_response
from jackstay.frontends.triton.inputs import unknown_input
from jackstay.triton_wire import pack, read_outputs, unpack
from jackstay.types import HEALTH_PROBE, INPUTS

JSON_LENGTH_HEADER = "inference-header-content-length"
"""Present where binary tensors follow the JSON in a body."""

_MAX_REPEATED_BYTES = 2**22
_WHOLE_NUMBER = ((int,), "a whole number")
_JSON_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "BYTES": ((str,), "a string. A schema or messages travel as JSON inside a string"),
    "BOOL": ((bool,), "true or false"),
    "FP32": ((int, float), "a number"),
}


def read_generate_request(body: bytes, may_stream: bool) -> Any:
    """The `ModelInferRequest` for a flat JSON object of inputs."""
    try:
        values = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not JSON: {error}.") from None
    if not isinstance(values, dict) or not isinstance(nested := values.pop("parameters", {}), dict):
        raise RequestError("The body, and any `parameters` in it, must be a JSON object.")
    if not isinstance(request_id := values.pop("id", ""), str):
        raise RequestError("`id` must be a string.")
    if repeated := values.keys() & nested.keys():
        raise RequestError(f"`{repeated.pop()[:100]}` is given twice, once in `parameters`.")
    message = service_pb2.ModelInferRequest(id=request_id)
    inputs = {}
    for name, value in (values | nested).items():
        if name == HEALTH_PROBE:
            message.parameters[name].bool_param = bool(value)
        elif name not in INPUTS:
            raise unknown_input(name)
        elif value not in (None, []) and (may_stream or name != "stream"):
            inputs[name] = value if isinstance(value, list) else [value]
    _add_inputs(message, inputs)
    return _with_inputs(message)


def _add_inputs(message: Any, inputs: dict[str, list[Any]]) -> None:
    """A list is a batch, unless the input itself is a list. Other values go to each of its rows."""
    is_list = {name: INPUTS[name].dims == (-1,) for name in inputs}
    num_rows = max((len(inputs[name]) for name in inputs if not is_list[name]), default=1)
    for name, elements in inputs.items():
        content, width = _pack_json(name, elements), len(elements) if is_list[name] else 1
        if len(elements) == width:
            if num_rows > 1 and len(content) * num_rows > _MAX_REPEATED_BYTES:
                raise RequestError(f"`{name}` is too large to go with a batch of {num_rows}.")
            content *= num_rows
        elif len(elements) != num_rows:
            raise RequestError(f"`{name}` needs one value, or one for each of {num_rows} rows.")
        message.inputs.add(name=name, datatype=INPUTS[name].datatype, shape=(num_rows, width))
        message.raw_input_contents.append(content)


def generate_reply(response: Any) -> Json:
    """Each tensor is flat, and one with a single element is a scalar."""
    outputs = read_outputs(response).items()
    return _identify(response) | {
        name: data[0] if len(data) == 1 else data for name, data in outputs
    }


class _TensorParameters(BaseModel, extra="forbid"):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None


class _Input(BaseModel):
    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=8)
    data: list[Any] = []
    parameters: _TensorParameters = _TensorParameters()


class _RequestedOutput(BaseModel):
    name: str
    parameters: _TensorParameters = _TensorParameters()


class _InferParameters(BaseModel, extra="forbid"):
    binary_data_output: bool = False


class _InferBody(BaseModel):
    id: str = ""
    inputs: list[_Input] = Field(max_length=len(INPUTS))
    outputs: list[_RequestedOutput] = Field([], max_length=100)
    parameters: _InferParameters = _InferParameters()


@dataclass(frozen=True)
class InferRequest:
    message: Any
    """A `ModelInferRequest`."""
    binary_outputs: dict[str, bool]
    """The outputs that say whether they want to be binary."""
    is_binary_by_default: bool

    @classmethod
    def read(cls, body: bytes, json_length: str | None) -> "InferRequest":
        end = len(body) if json_length is None else _read_length(json_length, len(body))
        try:
            parsed = _InferBody.model_validate_json(body[:end])
        except ValidationError as error:
            raise RequestError(explain(error, "body")) from None
        message = service_pb2.ModelInferRequest(id=parsed.id)
        for tensor in parsed.inputs:
            if tensor.name not in INPUTS:
                raise unknown_input(tensor.name)
            if tensor.datatype != (datatype := INPUTS[tensor.name].datatype):
                raise RequestError(f"`{tensor.name}` must have the datatype {datatype}.")
            if (num_bytes := tensor.parameters.binary_data_size) is None:
                content = _pack_json(tensor.name, _flatten(tensor.data))
            else:
                content, end = body[end : end + num_bytes], end + num_bytes
            if tensor.name != "stream":
                message.inputs.add(name=tensor.name, datatype=datatype, shape=tensor.shape)
                message.raw_input_contents.append(content)
        if end != len(body):
            raise RequestError("The inputs' `binary_data_size` do not add up to the body's length.")
        for output in parsed.outputs:
            message.outputs.add(name=output.name)
        wishes = {output.name: output.parameters.binary_data for output in parsed.outputs}
        binary_outputs = {name: wish for name, wish in wishes.items() if wish is not None}
        return cls(_with_inputs(message), binary_outputs, parsed.parameters.binary_data_output)

    def reply(self, response: Any) -> Response:
        outputs, binary = [], []
        for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True):
            output = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
            if self.binary_outputs.get(tensor.name, self.is_binary_by_default):
                output["parameters"] = {"binary_data_size": len(content)}
                binary.append(content)
            else:
                output["data"] = unpack(tensor.datatype, content)
            outputs.append(output)
        document = _identify(response) | {"outputs": outputs}
        if not binary:
            return json_response(document)
        head = to_json(document)
        headers = {JSON_LENGTH_HEADER: str(len(head))}
        return Response(b"".join([head, *binary]), 200, headers, "application/octet-stream")


def _identify(response: Any) -> Json:
    fields = {"model_name": response.model_name, "model_version": response.model_version}
    return {"id": response.id, **fields} if response.id else fields


def _with_inputs(message: Any) -> Any:
    """Triton's batcher would refuse a request with no tensor, in words that help nobody."""
    if not message.inputs:
        raise RequestError("Send either `text_input` or `messages`.")
    return message


def _pack_json(name: str, elements: list[Any]) -> bytes:
    datatype = INPUTS[name].datatype
    kinds, description = _JSON_TYPES.get(datatype, _WHOLE_NUMBER)
    if any(type(element) not in kinds for element in elements):
        raise RequestError(f"`{name}` must be {description}.")
    try:
        return pack(datatype, elements)
    except (struct.error, OverflowError):
        raise RequestError(f"`{name}` is out of range for {datatype}.") from None


def _flatten(data: list[Any]) -> list[Any]:
    while data and all(isinstance(row, list) for row in data):
        data = [element for row in data for element in row]
    return data


def _read_length(header: str, body_length: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and int(header) <= body_length):
        raise RequestError(f"The header {JSON_LENGTH_HEADER} must be a length within the body.")
    return int(header)
