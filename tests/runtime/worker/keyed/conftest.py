import logging

import pytest

from tests.runtime.worker.keyed.cast import seen


@pytest.fixture(autouse=True)
def nothing_seen():
    seen.clear()


@pytest.fixture(autouse=True)
def handlers_may_raise():
    """A simulation takes any logged error for a crash, and these tests' handlers raise on purpose."""
    logger = logging.getLogger("runtime.serve")
    logger.addFilter(keep := lambda record: record.msg != "%s failed")
    yield
    logger.removeFilter(keep)
