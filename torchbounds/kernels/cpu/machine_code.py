"""Compiling LLVM assembly for this processor, and keeping the result for later processes."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

import llvmlite.binding as llvm

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.lru_cache(maxsize=4096)
def compiled(assembly: str) -> llvm.ExecutionEngine:
    """An engine that holds the machine code, which it frees when it is dropped."""
    target, host = _target()
    machine = target.create_target_machine(**host, opt=2, jit=True)
    key = repr((llvm.llvm_version_info, machine.triple, host, assembly))
    name = hashlib.sha256(key.encode()).hexdigest()
    if (code := _stored(name)) is None:
        _store(name, code := _object_code(assembly, machine))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@functools.cache
def _target() -> tuple[llvm.Target, dict[str, str]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    return llvm.Target.from_triple(llvm.get_process_triple()), host


def _object_code(assembly: str, machine: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(assembly)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def _folder() -> Path:
    """The cache. What it holds is run as code, so one that others can write to is refused."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("TORCHBOUNDS_CACHE") or Path(caches, "torchbounds"), "kernels")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"{folder} is not private")
    return folder


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _stored(name: str) -> bytes | None:
    """The cache only saves time: a file that is missing or damaged is compiled again."""
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder
        content = (_folder() / name).read_bytes()
        if content[:_DIGEST_BYTES] == _checksum(name, code := content[_DIGEST_BYTES:]):
            return code
    return None


def _store(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_checksum(name, code) + code)
        os.replace(file.name, folder / name)
