import pytest

import actors
from tests.runtime.model.serving.json_cases import Celsius


@pytest.fixture(autouse=True)
def registered_celsius():
    actors.register_type(Celsius, lambda value: value.degrees, Celsius)
