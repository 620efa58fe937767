"""Finds a checkpoint's safetensors files, and reads slices of their tensors."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

import torch

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor in a file."""

    path: Path
    key: str
    shape: tuple[int, ...]
    #: In safetensors' words, such as "BF16".
    dtype: str

    def __str__(self) -> str:
        return f"{self.key} in {self.path.name}"

    def read_into(self, target: torch.Tensor, dim: int, start: int) -> None:
        """Fills the target with the entries from ``start`` on along ``dim``.

        The file is mapped anew each time, so that the pages which were read leave the process.
        """
        from safetensors import safe_open

        with safe_open(self.path, "pt") as file:
            if tuple(target.shape) == self.shape:
                target.copy_(file.get_tensor(self.key))
            else:
                index = (*[slice(None)] * dim, slice(start, start + target.shape[dim]))
                target.copy_(file.get_slice(self.key)[index])


def list_entries(source: str, revision: str | None) -> list[Entry]:
    """Reads the files' headers, which also shows whether they are complete."""
    from safetensors import SafetensorError, safe_open

    entries = []
    for path in _weight_files(source, revision):
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    view = file.get_slice(key)
                    entries.append(Entry(path, key, tuple(view.get_shape()), view.get_dtype()))
        except SafetensorError as error:
            raise OSError(
                f"from_pretrained: {path} is truncated or damaged ({error}). Delete it, and "
                "download or write it again."
            ) from error
    return entries


def _weight_files(source: str, revision: str | None) -> list[Path]:
    if single := _find(source, _SINGLE, revision):
        return [single]
    index = _find(source, _INDEX, revision)
    if index is None:
        raise FileNotFoundError(
            f"from_pretrained: {source} has neither {_SINGLE} nor {_INDEX}. For another format, "
            "load the model with transformers and call parallelize."
        )
    try:
        names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise OSError(
            f"from_pretrained: {index} is truncated or damaged ({error!r}). Delete it, and "
            "download or write it again."
        ) from error
    paths = {name: _find(source, name, revision) for name in names}
    if missing := [name for name, path in paths.items() if path is None]:
        raise FileNotFoundError(
            f"from_pretrained: {source} lacks {', '.join(missing)}, which {_INDEX} lists. "
            "Download or write the checkpoint again."
        )
    return [path for path in paths.values() if path]


def _find(source: str, name: str, revision: str | None) -> Path | None:
    """In a folder, or on the Hugging Face Hub. Its cache lets one rank of a host download."""
    if Path(source).is_dir():
        path = Path(source, name)
        return path if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except errors.EntryNotFoundError:
        return None
