from functools import cache
from pathlib import Path

import pytest
import tiny
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
_twins = cache(tiny.Twins)


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    """Twins of each supported architecture."""
    return _twins(request.param)


@pytest.fixture(scope="session")
def llama():
    return _twins("llama")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder
