"""A Hugging Face checkpoint, opened in order of cost so that faults show before a long load."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import huggingface_hub.utils
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from meridian_jax.errors import InputError, naming
from meridian_jax.mesh import MeshLike, make_mesh
from meridian_jax.models import loading
from meridian_jax.models.config import Json, ModelConfig
from meridian_jax.models.transformer import Transformer, tensor_shapes

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A folder of config, tokenizer and safetensors files.

    Attributes:
      name: the hub id, or the folder's resolved path.
      folder: where the files are.
      revision: the hub's commit, or None for a folder.
      config: the architecture.
      generation: generation_config.json, with config.json's stop tokens if it has none.
    """

    name: str
    folder: Path
    revision: str | None
    config: ModelConfig
    generation: Json

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> Self:
        """Reads the small files of a folder or hub id. It downloads and reads no weights."""
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"a checkpoint is a hub id or a folder, not {source!r}")
        name, folder = os.fspath(source), Path(source).expanduser()
        if name and folder.is_dir():
            folder = folder.resolve()
            name, revision = str(folder), None
        elif not name or folder.exists() or name.startswith((".", "/", "~")):
            raise InputError(f"checkpoint {name!r} is not a folder")
        else:
            with huggingface_hub.utils.disable_progress_bars():
                folder = _download(name, _SMALL_FILES)
            revision = folder.name
        raw = _read_json(folder / "config.json")
        with naming(f"{name}: config.json"):
            config = ModelConfig.from_hf(raw)
        generation_file = folder / "generation_config.json"
        generation = _read_json(generation_file) if generation_file.exists() else {}
        if generation.get("eos_token_id") is None:
            generation["eos_token_id"] = raw.get("eos_token_id")
        return cls(name, folder, revision, config, generation)

    def check_weights(self) -> None:
        """Downloads the weights, and checks from their headers that they fit the config."""
        self._tensor_files  # noqa: B018

    def load(
        self, dtype: DTypeLike = jnp.bfloat16, mesh: MeshLike | None = None, *, int8: bool = False
    ) -> Transformer:
        """Reads the weights onto the default device, or each share onto its devices in `mesh`.

        `int8` rounds them to eight bits, which only a drafter can afford.
        """
        config = self.config
        if _HEAD in self._tensor_files and config.tied_embeddings:
            # As in transformers, a stored head that differs from the embedding is not tied.
            same = np.array_equal(self._read(_HEAD), self._read("model.embed_tokens.weight"))
            config = dataclasses.replace(config, tied_embeddings=same)
        devices = None if mesh is None else make_mesh(mesh)
        return loading.load(config, self._read, dtype, devices, int8=int8)

    def _read(self, name: str, part: loading.Part = ()) -> np.ndarray:
        with _opened(self._tensor_files[name]) as file:
            return file.get_slice(name)[part] if part else file.get_tensor(name)

    @functools.cached_property
    def _tensor_files(self) -> dict[str, Path]:
        shards = self._shards()
        if self.revision is not None and not all((self.folder / s).exists() for s in shards):
            _download(self.name, shards, self.revision)
        wanted, found = tensor_shapes(self.config), {}
        allowed = tensor_shapes(dataclasses.replace(self.config, tied_embeddings=False))
        for path in (self.folder / shard for shard in shards):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name in allowed:
                        _check_tensor(name, file.get_slice(name), allowed[name])
                        found[name] = path
                    elif not name.endswith("rotary_emb.inv_freq"):  # Older files store these.
                        raise InputError(f"tensor {name} has no place in config.json's model")
        if missing := [name for name in wanted if name not in found]:
            raise InputError(f"{self.name} lacks {len(missing)} tensors, such as {missing[0]}")
        return found

    def _shards(self) -> list[str]:
        if (self.folder / _WEIGHTS).exists() or not (self.folder / _INDEX).exists():
            return [_WEIGHTS]
        weight_map = _read_json(self.folder / _INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{self.folder / _INDEX} has no weight_map")
        return sorted(set(map(str, weight_map.values())))


def _download(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{repo!r} is not a folder, and did not download: {cause}") from error
    return Path(folder)


def _read_json(path: Path) -> dict[str, Any]:
    with naming(path):
        document = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(document, dict):
            raise InputError("it must hold a JSON object")
        return document


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with naming(path):
        if not path.is_file():
            raise InputError("the weights file is missing; only safetensors are read")
        try:  # Not mapped, since mapped pages count as the process's memory.
            with safetensors.safe_open(path, "numpy", backend="pread") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise InputError(f"the file is cut off or damaged ({error})") from error


def _check_tensor(name: str, header: Any, shape: tuple[int, ...]) -> None:
    if header.get_dtype() not in ("BF16", "F16", "F32"):
        raise InputError(f"tensor {name} is {header.get_dtype()}, which is not implemented")
    if (stored := tuple(header.get_shape())) != shape:
        raise InputError(f"tensor {name} has shape {stored}, but config.json implies {shape}")
