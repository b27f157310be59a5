"""Whole networks as people keep them: modules, state dicts, files and saved models' folders."""

import dataclasses
import errno
import glob
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchbounds.io import checkpoints, formats, lora
from torchbounds.io.atomic import read_json
from torchbounds.io.names import listed, natural_order
from torchbounds.io.rows import Rows
from torchbounds.io.shard_files import find_files, gaps_in, is_index
from torchbounds.io.tensor_choice import Entry, refuse_quantised

Network = nn.Module | Mapping[str, Any] | str | os.PathLike[str]

_MODEL_FILE = re.compile(r"((diffusion_)?pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_SHARD = re.compile(r"(.*?)\d+[-_.]of[-_.]\d+\.\w+")
_CONTAINERS = "state_dict", "model_state_dict", "model_state", "model", "net", "network", "module"
_TRAINING_STATE = re.compile(
    r"(.*_)?(opt|optim(i[sz]er)?s?|schedulers?|scaler|callbacks|loops|rng|ema)(_.*)?", re.IGNORECASE
)
_OTHER_FORMATS = ".pkl", ".pickle", ".joblib", ".npz", ".h5", ".onnx", ".gguf", ".msgpack"
_STATISTICS = re.compile(r"(.*\.)?(running_(mean|var)|num_batches_tracked|_extra_state(\..*)?)")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")


@dataclasses.dataclass(frozen=True)
class Saved:
    """One network's float tensors by name. None has been read yet.

    Attributes:
        buffers: The tensors that are known not to be parameters, as only a module can tell.
        adapter_of: For a LoRA adapter, what it calls its base, which may be "".
    """

    name: str
    tensors: dict[str, Rows]
    buffers: frozenset[str] = frozenset()
    adapter_of: str | None = None


def plain_name(name: str) -> str:
    """A tensor's name without what compiling or sharding its module has added."""
    return _WRAPPERS.sub("", name)


def open_network(network: Network, name: str) -> Saved:
    """`name` is what messages call it, unless it has a path."""
    if isinstance(network, str | os.PathLike):
        return _from_files(str(network), _files_of(Path(network).expanduser()))
    if isinstance(network, nn.Module):
        if any(map(nn.parameter.is_lazy, network.parameters())):
            raise ValueError(f"{name} has parameters with no value yet; call it once first")
        buffers = {plain_name(key) for key, _ in network.named_buffers(remove_duplicate=False)}
        saved = _from_entries(name, checkpoints.entries_of(network.state_dict(), name, []), None)
        return dataclasses.replace(saved, buffers=frozenset(buffers))
    if isinstance(network, Mapping):
        return _from_entries(name, checkpoints.entries_of(_weights_in(network), name, []), None)
    raise ValueError(f"{name} must be a module, a state dict or a path; got {network!r:.80}")


def list_networks(networks: Any, most: int) -> list[tuple[str, Network]]:
    """Each network with its name, from a list, a dictionary by name, a folder or a glob."""
    if isinstance(networks, str | os.PathLike):
        networks = [networks]
    if isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList):
        raise ValueError("checkpoints must be several networks; got one module")
    if isinstance(networks, Mapping):
        if any(isinstance(value, Tensor) for value in networks.values()):
            raise ValueError("checkpoints must be several networks; got one state dict")
        named = [(str(name), network) for name, network in networks.items()]
    elif isinstance(networks, Iterable):
        given, named = list(itertools.islice(networks, 64 * most)), []  # Shards count here.
        for at, network in enumerate(given):
            if isinstance(network, str | os.PathLike):
                paths = _expanded(Path(network).expanduser(), is_alone=len(given) == 1)
                named += [(str(path), path) for path in paths]
            else:
                named.append((f"checkpoint {at}", network))
        named = _one_for_each_set_of_shards(named)
    else:
        raise ValueError(f"checkpoints must be a list of networks; got {networks!r:.80}")
    if len(named) > most:
        raise ValueError(f"there are {len(named):,} checkpoints; the limit is {most:,}")
    return named


def _expanded(location: Path, is_alone: bool) -> list[Path]:
    """The networks that a path names: itself, what its folder holds, or what it matches."""
    if location.is_file() or (location.is_dir() and not is_alone and _model_files(location)):
        return [location]
    if location.is_dir():
        paths = list(location.iterdir())
    elif re.search(r"[*?[]", str(location)):
        paths = list(map(Path, glob.glob(str(location), recursive=True)))
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(location))
    networks = [x for path in sorted(paths, key=natural_order) for x in _network_at(path)]
    if not networks:
        raise ValueError(f"{location} has no .pt or .safetensors file, and no saved model's folder")
    return networks


def _network_at(path: Path) -> list[Path]:
    """What one entry of a folder of tasks stands for, which is one network or none."""
    if path.name.startswith(".") or _is_a_run(path):
        return []
    if not path.is_dir():  # Weights that cannot be read are kept, to be refused by name.
        is_unreadable = not path.exists() or path.suffix.lower() in _OTHER_FORMATS
        return [path] if is_unreadable or _is_weights(path) or is_index(path) else []
    if any(map(_is_weights, path.iterdir())):
        return [path]
    inner = [x for entry in sorted(path.iterdir(), key=natural_order) for x in _network_at(entry)]
    inner = [x for x in inner if x.is_dir()] or inner
    if len(inner) > 1:
        raise ValueError(
            f"{path} should hold one task's network, but holds {listed([*map(str, inner)], 3)}; "
            "choose one for each task with a pattern"
        )
    return inner


def _is_a_run(folder: Path) -> bool:
    """Whether torchbounds wrote it, as when `--run` is inside the folder of checkpoints."""
    try:
        return {"command", "format"} <= read_json(folder / "settings.json").keys()
    except (ValueError, OSError):
        return False


def _is_weights(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    try:
        return (formats.by_name(path) or formats.identify(path)) in ("torch", "safetensors")
    except ValueError:
        return False


def _one_for_each_set_of_shards(named: list[tuple[str, Network]]) -> list[tuple[str, Network]]:
    """A shard stands for its whole set, and so does the set's index."""
    seen: set[Path] = set()
    kept = []
    for name, network in named:
        if isinstance(network, Path) and (_SHARD.fullmatch(network.name) or is_index(network)):
            if network in seen or seen.issuperset(files := _files_of(network)):
                continue
            seen.update(files)
        kept.append((name, network))
    return kept


def _model_files(folder: Path) -> list[Path]:
    """The weights, if this is the folder of one saved model. Safetensors come first."""
    paths = sorted(folder.iterdir(), key=lambda x: ("safetensors" not in x.name, natural_order(x)))
    indexes = [x for x in paths if re.fullmatch(r".*\.(safetensors|bin)\.index\.json", x.name)]
    named = [*indexes, *(path for path in paths if _MODEL_FILE.fullmatch(path.name))]
    return _files_of(named[0]) if named else []


def _files_of(path: Path) -> list[Path]:
    """The files that hold one network."""
    if path.is_dir():
        if files := _model_files(path):
            return files
        weights = sorted(filter(_is_weights, path.iterdir()), key=natural_order)
        if not weights or len(files := _files_of(weights[0])) < len(weights):
            held = listed([file.name for file in weights]) or "no .pt or .safetensors file"
            raise ValueError(f"{path} should hold one network, but holds {held}; name the file")
        return files
    files = find_files(path, "weights")[0]
    if len(files) > 1 and not is_index(path):
        raise ValueError(f"{path} should be one network, but matches {len(files):,} files")
    if shard := _SHARD.fullmatch(path.name):
        beside = ((x, _SHARD.fullmatch(x.name)) for x in path.parent.glob(f"*{path.suffix}"))
        files = sorted(x for x, other in beside if other and other[1] == shard[1])
        for gap in gaps_in(files):
            raise ValueError(f"{path.parent}: {gap.text}")
    return files


def _from_files(name: str, files: list[Path]) -> Saved:
    entries: dict[str, Entry] = {}
    for file in files:
        kind = formats.identify(file)
        if kind not in ("torch", "safetensors"):
            raise ValueError(f"{file} is not a network: it is neither .pt nor .safetensors")
        if kind == "torch":
            content = _weights_in(checkpoints.torch_content(file, of_a_trainer=True))
            own = checkpoints.entries_of(content, str(file), [file])
        else:
            own = checkpoints.safetensors_entries(file)
        if not own:
            raise ValueError(
                f"{file} holds no tensor, other than in Python objects, which are never loaded; "
                "save weights as torch.save(model.state_dict(), path)"
            )
        if repeated := own.keys() & entries.keys():
            raise ValueError(
                f"{file} and another file of its set both hold {min(repeated)!r}, so they are "
                "not the shards of one network; if each is a network, number them in another way"
            )
        entries |= own
    return _from_entries(name, entries, files[0])


def _weights_in(content: Any) -> Any:
    """The state dict, without what a trainer saves beside it."""
    if not isinstance(content, Mapping):
        return content
    kept = {
        key: value
        for key, value in content.items()
        if isinstance(value, Tensor) or not _TRAINING_STATE.fullmatch(str(key))
    }
    for key in _CONTAINERS:
        if isinstance(kept.get(key), Mapping):
            beside = checkpoints.entries_of(kept | {key: None}, "", []).values()
            if not any(entry.floating and entry.shape for entry in beside):
                return _weights_in(kept[key])
    return kept


def _from_entries(name: str, entries: dict[str, Entry], file: Path | None) -> Saved:
    entries = {plain_name(k): x for k, x in entries.items() if not _STATISTICS.fullmatch(k)}
    refuse_quantised(name, entries)
    tensors = {key: x.open() for key, x in entries.items() if x.floating and all(x.shape)}
    is_adapter = file is not None and file.name.startswith("adapter_model")
    if not (is_adapter or lora.has_factors(tensors)):
        return Saved(name, tensors)
    config = lora.read_config(name, file)
    base = str(config.get("base_model_name_or_path") or "")
    return Saved(name, lora.as_moves(name, tensors, config), adapter_of=base)
