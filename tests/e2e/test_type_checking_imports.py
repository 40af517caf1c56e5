"""Types that are imported under TYPE_CHECKING. A real cluster is the oracle for the test network."""

import os
import subprocess
import sys

RECORD = "import dataclasses\n@dataclasses.dataclass\nclass {}:\n    code: str\n"
FILES = {
    "shop/__init__.py": "",
    "shop/coupons.py": RECORD.format("Coupon"),
    "shop/notes.py": RECORD.format("Note"),
    "strangers.py": RECORD.format("Stranger"),
    "gifts.py": RECORD.format("Gift"),
    "forms.py": RECORD.format("Form"),
    "orders.py": """
import dataclasses, typing
if typing.TYPE_CHECKING:
    import gifts
@dataclasses.dataclass
class Order:
    gift: "gifts.Gift"
""",
    "shop/service.py": """
from __future__ import annotations
import sys
from typing import TYPE_CHECKING
import actors, runtime
from orders import Order
if TYPE_CHECKING:
    import only_a_stub, wave
    from forms import Form
    from .coupons import Coupon
    from .notes import Note as Memo

class Shop(actors.Actor):
    def __init__(self, memos: list[Memo]):
        self.memos = memos
    async def use(self, coupons: list[Coupon], sound: wave.Wave_read | None = None) -> str:
        return coupons[0].code + self.memos[0].code + ("wave" if "wave" in sys.modules else "")
    async def order(self, order: Order) -> str:
        return order.gift.code
    async def anything(self, value) -> str:
        return value.code
    @runtime.endpoint
    async def post(self, form: Form) -> str:
        return form.code

def task(coupon: Coupon) -> str:
    return coupon.code
""",
    "program.py": """
import json, sys, urllib.request
import trio, actors, actors.testing, runtime
from gifts import Gift
from orders import Order
from shop.coupons import Coupon
from shop.notes import Note
from shop.service import Shop, task
from strangers import Stranger

async def use(shop):
    print(await shop.use([Coupon("a")]), await shop.order(Order(Gift("c"))))
    try:
        print(await shop.anything(Stranger("d")))
    except actors.EncodingError as error:
        print("has not imported" in str(error))

async def main():
    async with actors.testing.open_network() as network:
        await use(await (await network.add_host("far")).spawn(Shop, [Note("b")]))
    async with runtime.connect() as cluster:
        await use(await cluster.spawn(Shop, [Note("b")]))
        print(await cluster.run(task, Coupon("e")))
        await cluster.deploy(Shop, [], name="typed-shop", route="/typed-shop")
        body = json.dumps({"form": {"code": "f"}}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{cluster.http_url}/typed-shop/post", body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            print((await trio.to_thread.run_sync(opener.open, request)).read().decode())
        finally:
            await cluster.undeploy("typed-shop")
""",
    "main.py": "if __name__ == '__main__':\n    import program, trio\n    trio.run(program.main)\n",
}


def test_they_work_on_a_cluster_and_the_test_network_refuses_what_it_does(shared_cluster, tmp_path):
    (tmp_path / "shop").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    env = os.environ | {"RUNTIME_ADDRESS": shared_cluster.url, "RUNTIME_TOKEN": shared_cluster.token}
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.stderr, done.stdout.splitlines()) == ("", ["ab c", "True", "ab c", "True", "e", '"f"'])
