"""What CTranslate2 needs on a GPU.

Its wheel has the CUDA runtime built in, but opens cuBLAS of CUDA 12 by name, and only at the first matrix product.
PyPI's torch brings that of CUDA 13.
"""

import ctypes
import os
import sys

LIBRARY = "libcublas.so.12"
# Where the package nvidia-cublas-cu12 puts it. The system's loader does not look there.
_PACKAGE_FOLDER = os.path.join("nvidia", "cublas", "lib")


def load_cublas() -> bool:
    """Loads the system's library, or else the package's, and says whether it could. CTranslate2 then finds it."""
    packaged = [os.path.join(folder, _PACKAGE_FOLDER, LIBRARY) for folder in sys.path]
    for path in (LIBRARY, *filter(os.path.isfile, packaged)):
        try:
            ctypes.CDLL(path, ctypes.RTLD_LOCAL)  # Its functions have the names of those that torch uses.
        except OSError:
            continue
        return True
    return False


def gpu_obstacle() -> str | None:
    """Why CTranslate2 cannot use this machine's GPUs, with the remedy. Where it can, they are made ready for it."""
    import ctranslate2

    if not ctranslate2.get_cuda_device_count():
        return "CTranslate2 finds no GPU. Install a build of it that supports this machine's."
    if not load_cublas():
        return f"on a GPU, CTranslate2 needs {LIBRARY}, which cannot be loaded. Run: pip install nvidia-cublas-cu12"
    return None
