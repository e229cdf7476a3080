"""OpenVINO without its usage analytics.

`import openvino` imports its model converter, which reports the import to Intel. The converter is
optional and we do not use it, so we make that import fail. The user's settings are not touched.
"""

# ruff: noqa: E402
import sys

sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov
import openvino.opset15 as ops
from openvino.op import _PagedAttentionExtension as PagedAttention

__all__ = ["PagedAttention", "ops", "ov"]
