"""Downloads a model: `python -m pdserve.child.fetch ID [REVISION] [--every-format]`.

A process of its own, because a download in a thread cannot be stopped. It prints
`progress DONE TOTAL` in bytes, and last `folder PATH`.
"""

import io
import sys
import time
from collections.abc import Collection
from fnmatch import fnmatch
from typing import Any

from huggingface_hub import HfApi, errors, snapshot_download
from tqdm import tqdm

# Exports for other runtimes, which are often several times the size of the weights.
_NEVER = (
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "runs/*", "*.mlpackage/*"),
    *("*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.tflite", "*.ot", "*.mlmodel"),
)
_BESIDE_SAFETENSORS = ("*.bin", "*.pt", "*.pth", "*.gguf")
# Mistral publishes its weights twice: in its own format, and in that of transformers.
_MISTRAL = "consolidated*.safetensors*"
_TRANSFORMERS = "model*.safetensors*"
# SGLang reads the second, but for these (`is_mistral_native_format`).
_READ_AS_MISTRAL = ("mistral-large-3", "mistral-small-4", "leanstral")


def unwanted(files: Collection[str]) -> list[str]:
    """Patterns for the files that SGLang would not read."""
    if any(fnmatch(file, "*.safetensors") and "/" not in file for file in files):
        return [*_NEVER, *_BESIDE_SAFETENSORS]
    return list(_NEVER)


def second_copy(model: str, files: Collection[str]) -> list[str]:
    """The pattern for the format that SGLang passes over, if the weights come in both."""
    weights = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    if not all(any(fnmatch(file, kind) for file in weights) for kind in (_MISTRAL, _TRANSFORMERS)):
        return []
    native = "params.json" in files and any(name in model.lower() for name in _READ_AS_MISTRAL)
    return [_TRANSFORMERS if native else _MISTRAL]


class _Progress(tqdm):  # type: ignore[misc]
    """The hub makes up to two byte counters: one for the network, one for the disk."""

    counters: list["_Progress"] = []  # noqa: RUF012
    printed = (0.0, 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})
        if self.unit == "B":
            self.counters.append(self)

    def display(self, *_args: Any, **_kwargs: Any) -> None:
        done = int(max((counter.n for counter in self.counters), default=0))
        total = int(max((counter.total or 0 for counter in self.counters), default=0))
        when, before = _Progress.printed
        if done > before and (time.monotonic() - when > 0.25 or done >= total):
            _Progress.printed = (time.monotonic(), done)
            print(f"progress {done} {total}", flush=True)


def _download(model: str, revision: str | None, *, every_format: bool) -> str:
    try:
        files = HfApi().model_info(model, revision=revision, timeout=20).siblings or []
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception as unreachable:
        # With no list of files, assume both formats: the one that SGLang prefers must be whole.
        both = ("params.json", "model.safetensors", "consolidated.safetensors")
        ignored = [*unwanted(both), *([] if every_format else second_copy(model, both))]
        try:
            return snapshot_download(
                model, revision=revision, ignore_patterns=ignored, local_files_only=True
            )
        except OSError:
            raise unreachable from None
    names = [file.rfilename for file in files]
    ignored = unwanted(names) + ([] if every_format else second_copy(model, names))
    return snapshot_download(
        model, revision=revision, ignore_patterns=ignored, tqdm_class=_Progress
    )


def _explain(error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            return "it is gated. Accept its licence on the hub and set HF_TOKEN"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "no such folder or hub model. Check the name; a private model needs HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "no such revision. Check `revision`"
        case errors.OfflineModeIsEnabled():
            return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or name a folder"
    said = " ".join(str(error).split())[:300]
    return f"{said or type(error).__name__}. Check the name, the network and the disk"


def main() -> None:
    words = [word for word in sys.argv[1:] if word != "--every-format"]
    model, revision = (*words, None)[:2]
    try:
        folder = _download(str(model), revision, every_format="--every-format" in sys.argv)
        print(f"folder {folder}")
    except Exception as error:
        sys.exit(f"error: cannot fetch {model}: {_explain(error)}.")


if __name__ == "__main__":
    main()
