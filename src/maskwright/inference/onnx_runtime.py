"""Running an exported model in ONNX Runtime."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from maskwright.errors import FileError, MaskwrightError
from maskwright.schema.model_config import ModelConfig
from maskwright.schema.record import explain
from maskwright.support.console import say
from maskwright.support.extras import import_from_extra
from maskwright.support.files import check_version
from maskwright.support.threads import compute_threads
from maskwright.tiler import Forward

METADATA = "maskwright"
"""The key of the config in an ONNX file's metadata."""
_LOG_ERRORS_ONLY = 3


def import_extra(name: str) -> Any:
    """A module of the extra `onnx`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_from_extra(name, "onnx", "ONNX files")


def as_input(pixels: np.ndarray) -> dict[str, np.ndarray]:
    return {"pixels": np.ascontiguousarray(np.moveaxis(pixels, -1, 0)[None], np.float32)}


def runs_on_gpus() -> bool:
    return "CUDAExecutionProvider" in import_extra("onnxruntime").get_available_providers()


def start_session(content: bytes, device: str = "cpu") -> Any:
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = compute_threads()
    options.log_severity_level = _LOG_ERRORS_ONLY
    # Spinning threads would keep the cores from blending, reading and writing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    kind, _, index = device.partition(":")
    if kind == "cuda" and runs_on_gpus():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(index or 0), "use_tf32": 0}))
    elif kind == "cuda":
        say("The ONNX file runs on the CPU. For the GPU, install onnxruntime-gpu in place of onnxruntime.")
    return runtime.InferenceSession(content, options, providers)


def outputs_of(session: Any, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """All of the file's outputs, as the channels of one array."""
    outputs = session.run(None, inputs)
    return outputs[0] if len(outputs) == 1 else np.concatenate(outputs, 1)


def forward_of(session: Any) -> Forward:
    def forward(pixels: np.ndarray) -> np.ndarray:
        return outputs_of(session, as_input(pixels))[0]

    return forward


def open_onnx(path: Path, device: str) -> tuple[ModelConfig, Forward]:
    import_extra("onnxruntime")
    if not path.is_file():
        raise FileError(path, "does not exist. Check the path.")
    try:
        session = start_session(path.read_bytes(), device)
        content = json.loads(session.get_modelmeta().custom_metadata_map[METADATA])
        stored_format = content.pop("format")
        check_version(path, stored_format, ModelConfig.FORMAT)
        config = ModelConfig.model_validate(content).migrated(stored_format)
    except ValidationError as error:
        raise FileError(path, f"has metadata that is not valid ({explain(error)}). Export the run again.") from None
    except (MaskwrightError, OSError, MemoryError):
        raise
    except Exception:  # ONNX Runtime's errors share no type.
        raise FileError(path, "is damaged, or is not from `maskwright export`. Export the run again.") from None
    return config, forward_of(session)
