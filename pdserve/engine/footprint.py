"""What a running worker consists of, besides its main process."""

from pathlib import Path


def is_vital(title: str) -> bool:
    """Whether a worker cannot serve without the inner process that `ps` shows by this title."""
    return title.startswith(("sglang::scheduler", "sglang::detokenizer", "sglang::data_parallel"))


def is_litter(shared_memory: Path) -> bool:
    """Files that belong to one life of one worker, and that SGLang leaves behind."""
    return shared_memory.name.startswith(("sglang_loads_", "sgl_shm_mq_"))
