from concurrent.futures import ThreadPoolExecutor

import pytest

from tools.examples import EXAMPLES, built


@pytest.fixture(scope="session")
def examples():
    """`examples["go"]["agent"]` is a command."""
    with ThreadPoolExecutor() as threads:
        return dict(zip(EXAMPLES, threads.map(built, EXAMPLES), strict=True))
