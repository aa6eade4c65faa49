"""Downloads a model: `python -m pdserve.child.fetch ID [REVISION]`.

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


def unwanted(files: Collection[str]) -> list[str]:
    """Patterns for the files that SGLang would not read."""
    if any(fnmatch(file, "*.safetensors") and "/" not in file for file in files):
        return [*_NEVER, *_BESIDE_SAFETENSORS]
    return list(_NEVER)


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


def _download(model: str, revision: str | None) -> str:
    try:
        files = HfApi().model_info(model, revision=revision, timeout=20).siblings or []
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception as unreachable:
        ignored = [*_NEVER, *_BESIDE_SAFETENSORS]
        try:
            return snapshot_download(
                model, revision=revision, ignore_patterns=ignored, local_files_only=True
            )
        except OSError:
            raise unreachable from None
    ignored = unwanted([file.rfilename for file in files])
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
    model, revision = (*sys.argv[1:], None)[:2]
    try:
        print(f"folder {_download(str(model), revision)}")
    except Exception as error:
        sys.exit(f"error: cannot fetch {model}: {_explain(error)}.")


if __name__ == "__main__":
    main()
