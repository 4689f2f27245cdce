import os
import sys

import pytest

# Set before torch is imported, here and in the fork server.
os.environ["OMP_NUM_THREADS"] = "1"
if "simgpu" in sys.modules:
    os.environ["SHARDWISE_TEST_GPU"] = "1"
if os.environ.get("SHARDWISE_TEST_GPU") != "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    collect_ignore = ["gpu"]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["SHARDWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def ranks(request, _private_cache):
    """`ranks(n, fn, *args)`: the results of `fn(*args)` on n warm ranks."""
    from tests.rank_pool import Ranks

    pools = Ranks(for_many_tests=len(request.session.items) > 100)
    yield pools
    pools.close()
