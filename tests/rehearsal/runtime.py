"""Builds the null CUDA runtime, starts Python on it, and reads its counters.

`python runtime.py ARGUMENTS` runs Python there, as in `runtime.py -m gapsum doctor`.
"""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
# `make rehearse` installs torch's CUDA build there. The compiler's caches stay there too.
HOME = CHECKOUT / os.environ.get("REHEARSAL_VENV", ".venv-cuda")
_SOURCE, _LIBRARY = HERE / "null_cuda.cpp", HOME / "null" / "libcuda.so.1"
_COUNTERS = re.findall(r"\w+", re.search(r"struct Counts \{\s*std::atomic<long>(.*?);", _SOURCE.read_text(), re.S)[1])
_REPLACED = re.compile(r"_*cuda|cu(?!File)[A-Z]|cublas|nccl|cudnn(Backend|Create$|Destroy$|[GS]etStream|GetCudart)")


def counts():
    """In a process that runs on it."""
    values = (ctypes.c_long * len(_COUNTERS)).in_dll(ctypes.CDLL(_LIBRARY.name), "null_counts")
    return dict(zip(_COUNTERS, values, strict=True))


def python(*arguments, source=CHECKOUT, env=None, **options):
    """`subprocess.run` of Python on the null GPU, with gapsum from `source`."""
    with FileLock(HOME / "build.lock"):  # Tests run side by side.
        _build()
    more_paths = filter(None, [os.environ.get("PYTHONPATH")])
    variables = {
        "LD_PRELOAD": _LIBRARY,
        "LD_LIBRARY_PATH": _LIBRARY.parent,
        "TRITON_LIBCUDA_PATH": _LIBRARY.parent,
        "TORCHINDUCTOR_CACHE_DIR": HOME / "inductor",
        "TRITON_CACHE_DIR": HOME / "triton",
        "PYTHONPATH": os.pathsep.join(map(str, (source, HERE, HERE.parent / "support", *more_paths))),
        "OMP_NUM_THREADS": 1,
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        # Above this many ranks, torch would wait for other ranks to make NCCL's ids.
        "TORCH_NCCL_RANKS_PER_ROOT": 1 << 20,
    }
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env = inherited | {name: str(value) for name, value in (variables | (env or {})).items()}
    return subprocess.run([HOME / "bin" / "python", "-P", *map(str, arguments)], env=env, **options)


def _build():
    (site,) = HOME.glob("lib/python3*/site-packages")
    # All libraries but torch and what it needs are those of the environment that this runs in.
    if not (link := site / "project.pth").exists() or link.read_text() != sysconfig.get_path("purelib"):
        link.write_text(sysconfig.get_path("purelib"))
    if _LIBRARY.exists() and _LIBRARY.stat().st_mtime > _SOURCE.stat().st_mtime:
        return
    _LIBRARY.parent.mkdir(exist_ok=True)
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *site.glob("torch/lib/*.so")], text=True)
    triton = site / "triton" / "backends" / "nvidia"
    names = {line.split()[1].partition("@")[0] for line in imported.splitlines() if len(line.split()) == 2}
    names |= {"cuCtxSynchronize", *re.findall(r"\bcu[A-Z]\w+", (triton / "driver.c").read_text())}
    rest = _LIBRARY.with_name("succeeding.c")
    replaced = filter(_REPLACED.match, names)
    rest.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in replaced))
    flags = ["-O1", "-fPIC", "-shared", f"-Wl,-soname,{_LIBRARY.name}", "-o", _LIBRARY]
    # The headers must be those that torch was built with. Triton's may be older, and serve for what they lack.
    flags += [f"-I{site / 'nvidia' / 'cu13' / 'include'}", f"-I{triton / 'include'}"]
    subprocess.run(["g++", "-std=c++17", *flags, _SOURCE, "-x", "c", rest, "-ldl", "-w"], check=True)
    _LIBRARY.with_name("libcuda.so").unlink(missing_ok=True)
    _LIBRARY.with_name("libcuda.so").symlink_to(_LIBRARY.name)


if __name__ == "__main__":
    sys.exit(python(*sys.argv[1:]).returncode)
