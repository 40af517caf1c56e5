"""What a script registers inside `main()` holds in the workers that it starts."""

SCRIPT = """
import json
import urllib.request

import numpy as np
import pydantic

import actors
import runtime


class Money:
    def __init__(self, cents):
        self.cents = cents


class Tip(Money):
    pass


class Model:
    def __init__(self, weight):
        self.weight = weight


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl


def double(money: Money) -> Money:
    return Money(money.cents * 2)


def fit(weight) -> Model:
    return Model(weight)


def fit_elsewhere(money):
    cluster = runtime.sync.current_cluster()
    return cluster.run(fit, cluster.run(double, money).cents)


class Service(actors.Actor):
    def __init__(self, model: Model):
        self.model = model

    @runtime.endpoint
    async def price(self, money: Money) -> tuple[Money, int, Link]:
        return Money(money.cents * self.model.weight), np.argmax([1, 2]), Link(url="http://127.0.0.1")


def main():
    with runtime.sync.open_cluster(cpus=2) as cluster:
        try:
            cluster.run(fit, 1)
        except actors.EncodingError as error:
            print("allow_pickle" in str(error))
        actors.allow_pickle(Model)
        actors.register_type(Money, lambda money: money.cents, Money, subclasses=True)
        model = cluster.run(fit_elsewhere, Tip(2))
        print(type(model) is Model, model.weight)
        service = cluster.deploy(Service, model, route="/s")
        print(service.price(Money(1))[0].cents)
        request = urllib.request.Request(f"{cluster.http_url}/s/price", b'{"money": 5}')
        with urllib.request.urlopen(request) as reply:
            print(json.load(reply))


if __name__ == "__main__":
    main()
"""


def test_registrations_reach_tasks_their_tasks_and_replicas(shell, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert shell.python(script).succeeds() == "True\nTrue 4\n4\n[20, 1, {'url': 'http://127.0.0.1/'}]\n"
