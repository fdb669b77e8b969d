"""Where disposable files live: built models, tuning results and the software driver."""

import os
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    return Path(os.environ.get("WGPU_EP_CACHE") or platformdirs.user_cache_dir("wgpu-ep"))
