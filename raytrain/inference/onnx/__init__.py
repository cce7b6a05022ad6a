"""A trained model as an ONNX graph: writing one, making it small, and running it."""

import os

from raytrain.errors import UserError

# onnxruntime would otherwise report the models that it loads to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
try:
    import onnxruntime  # noqa: F401
except ImportError as error:
    raise UserError(f"ONNX needs an extra: pip install 'raytrain[onnx]' ({error})") from None
