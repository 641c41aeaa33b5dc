import os
from pathlib import Path

import jax
import jaxtyping
import pytest

# It takes effect as each module is first imported, so it comes before any of them.
jaxtyping.install_import_hook("jaxsim", "shape_checks.check_shapes")
jax.config.update("jax_numpy_rank_promotion", "raise")

from jaxsim.jax_settings import use_quicker_compiler  # noqa: E402

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

use_quicker_compiler()
jax.config.update("jax_disable_most_optimizations", True)  # The tests compile for longer than they compute.


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Most of the suite's time is compiling, so its workers share a cache. It starts empty, unless one is named."""
    folder = tmp_path_factory.getbasetemp()
    empty = (folder if worker_id == "master" else folder.parent) / "compiled"
    jax.config.update("jax_compilation_cache_dir", os.environ.get("JAXSIM_TEST_CACHE", str(empty)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public measurements are not in ../shared/data")
    return SHARED_DATA
