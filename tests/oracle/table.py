"""Ordinary code. `test_layouts.py` makes this file a script, a package's module, or a notebook's cell.

Each case is given an empty folder. Its result, its exception and the files that it leaves are compared.
Cases import their libraries themselves, because many of the processes that import this file need none.
"""

import argparse
import asyncio
import concurrent.futures
import configparser
import contextlib
import contextvars
import csv
import dataclasses
import decimal
import enum
import functools
import importlib
import importlib.metadata
import importlib.resources
import inspect
import io
import json
import logging
import multiprocessing
import os
import pickle
import pkgutil
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import typing
import warnings
from pathlib import Path

import pydantic

CASES = {}
FILES = ("script", "src", "editable")
PACKAGES = ("src", "editable")


def case(*layouts):
    """Add a case, for these layouts or for all."""

    def add(function):
        if os.path.basename(os.getcwd()) in (layouts or (*FILES, "notebook")):
            CASES[function.__name__] = function
        return function

    return add


# What the program does on import.

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.1)
OPTIONS, _ = parser.parse_known_args()
log = logging.getLogger(__name__)
warnings.filterwarnings("error", message="set on import")
decimal.getcontext().prec = 12
LOCK = threading.Lock()
TENANT = contextvars.ContextVar("tenant")
TENANT.set("set on import")
MISSING = object()

FACTOR = 1
CONFIG = {"mode": "default"}
STEPS = []
ALIASED = {}
INI = configparser.ConfigParser()
_loaded = None


class Defaults:
    retries = 0


@dataclasses.dataclass
class Limits:
    size: int = 1


LIMITS = Limits()


class Colour(enum.Enum):
    RED = 1


class Order(pydantic.BaseModel):
    count: int
    colour: Colour = Colour.RED
    parts: "list[Order]" = []


class OutOfStock(Exception):
    pass


class Outdated(UserWarning):
    pass


def square(x):
    return x * x


def scaled_by_rate(x):
    return x * OPTIONS.rate


def fill(settings):
    settings["filled"] = True


def configure():
    """What the program does in `main()`, before it starts any work."""
    global FACTOR
    FACTOR = 7
    CONFIG["mode"] = "fast"
    STEPS.append(square)
    fill(ALIASED)
    INI.read_string("[db]\nport = 5")
    Defaults.retries = 3
    LIMITS.size = 9
    os.environ["SHOP_REGION"] = "north"
    logging.basicConfig(filename="program.log", level=logging.WARNING, format="%(name)s|%(message)s")
    logging.getLogger("shop.verbose").setLevel(logging.DEBUG)
    warnings.simplefilter("error", Outdated)
    sys.setrecursionlimit(4000)
    decimal.getcontext().rounding = decimal.ROUND_UP


# Arguments, and the process itself.


@case()
def arguments(out):
    return sys.argv


@case()
def options_parsed_on_import(out):
    return OPTIONS.rate


@case()
def options_parsed_by_click(out):
    import click

    @click.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
    @click.option("--rate", default=0.1)
    def command(rate):
        return rate

    return command.main(standalone_mode=False)


@case()
def names(out):
    return __name__, square.__module__, repr(Order), repr(Limits()), log.name


@case(*FILES)
def own_source(out):
    return inspect.getsource(square), Path(__file__).name, sys.modules[__name__].square is square


@case()
def working_directory(out):
    return os.getcwd(), Path("beside.txt").read_text()


@case("script")
def files_beside_the_script(out):
    here = Path(__file__).parent
    return __file__, (here / "beside.txt").read_text(), [each.name for each in here.glob("*.txt")]


@case("script")
def module_named_at_run_time(out):
    return importlib.import_module("".join(["plug", "in"])).NAME


@case()
def subprocesses(out):
    command = [sys.executable, "-S", "-c", "import os; print(os.environ['SHOP_REGION'])"]
    return os.getenv("SHOP_REGION"), subprocess.check_output(command)


@case()
def deep_recursion(out):
    def depth(n):
        return n and 1 + depth(n - 1)

    return depth(3000)


@case()
def decimal_context(out):
    return decimal.Decimal(1) / 7


@case(*FILES)
def context_variable(out):
    return TENANT.get()


# Globals.


@case()
def global_assigned_in_main(out):
    return FACTOR


@case()
def globals_changed_in_main(out):
    return CONFIG["mode"], [step(3) for step in STEPS], INI["db"]["port"], Defaults.retries, LIMITS


@case()
def global_changed_through_a_parameter(out):
    return ALIASED


@case(*FILES)
def globals_that_cannot_be_copied(out, value=MISSING):
    with LOCK:
        return value is MISSING


@case()
def global_as_a_cache(out):
    global _loaded
    if _loaded is None:
        _loaded = [1, 2]
    return _loaded


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@case()
def cached_recursion(out):
    return fibonacci(60)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


@case()
@doubled
def decorated(out):
    return FACTOR


# Packages.


@case(*PACKAGES)
def package_data(out):
    by_path = Path(__file__).with_name("prices.csv").read_text()
    by_name = importlib.resources.files("shop").joinpath("prices.csv").read_text()
    return by_path, by_name, pkgutil.get_data("shop", "prices.csv")


@case(*PACKAGES)
def modules_of_the_package(out):
    return [each.name for each in pkgutil.iter_modules(importlib.import_module("shop").__path__)]


@case("editable")
def own_metadata(out):
    (entry,) = importlib.metadata.entry_points(group="shop.steps")
    return importlib.metadata.version("shop"), entry.load()(4)


@case()
def metadata_of_a_library(out):
    return importlib.metadata.version("tqdm")


# Logging and warnings.


@case()
def logging_set_up_in_main(out):
    start = Path("program.log").stat().st_size
    log.info("hidden")
    log.warning("shown %d", 1)
    logging.getLogger("shop.verbose").debug("detail")
    return Path("program.log").read_text()[start:]


@case()
def logging_set_up_in_the_work(out):
    logger = logging.getLogger("shop.job")
    logger.addHandler(handler := logging.FileHandler(out / "job.log"))
    logger.error("failed")
    logger.removeHandler(handler)
    handler.close()


@case()
def warning_filter_from_import(out):
    warnings.warn("set on import", stacklevel=1)


@case()
def warning_filter_from_main(out):
    warnings.warn("old", Outdated, stacklevel=1)


@case()
def warnings_recorded(out):
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.warn("careful", DeprecationWarning, stacklevel=1)
    return [str(each.message) for each in caught]


# Parallel work inside the work.


def in_pool(method, function):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map_async(function, range(3)).get(60)


@case()
def pool_by_fork(out):
    return in_pool("fork", scaled_by_rate)


@case("script", "src")
def pool_by_spawn(out):
    return in_pool("spawn", scaled_by_rate)


@case("script")
def pool_by_forkserver(out):
    return in_pool("forkserver", scaled_by_rate)


@case()
def executors(out):
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(1, context) as processes:
        limits = processes.submit(Limits, 4).result()
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        return limits, list(threads.map(square, range(3)))


@case("script", "notebook")
def joblib_processes(out):
    import joblib

    return joblib.Parallel(n_jobs=2)(joblib.delayed(square)(x) for x in range(4))


@case(*FILES)
def joblib_cache(out):
    import joblib

    with tempfile.TemporaryDirectory() as folder:
        cached = joblib.Memory(folder, verbose=0).cache(square)
        return cached(3), cached.check_call_in_cache(3)


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return square(index) * FACTOR


@case("torch")
def data_loader(out):
    from torch.utils.data import DataLoader

    loader = DataLoader(Squares(), batch_size=2, num_workers=1, multiprocessing_context="fork")
    return [batch.tolist() for batch in loader]


# Libraries.


@case()
def progress_bar(out):
    import tqdm

    total = sum(tqdm.tqdm(range(100), desc="counting", mininterval=0))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        print(total)
    return printed.getvalue()


@case()
def database(out):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.create_function("square", 1, square)
        connection.execute("create table t (x unique)")
        connection.execute("insert into t values (square(3))")
        (out / "dump.sql").write_text("\n".join(connection.iterdump()))
        connection.execute("insert into t values (9)")


@case()
def models(out):
    order = Order.model_validate({"count": "2", "parts": [{"count": 1}]})
    return order, order.model_dump_json(), sorted(typing.get_type_hints(Limits))


def answer(request):
    import httpx

    return httpx.Response(200, json={"path": request.url.path})


@case()
def http_client(out):
    import httpx

    with httpx.Client(transport=httpx.MockTransport(answer)) as client:
        return client.get("http://127.0.0.1/a").json()


@case(*FILES)
def http_client_on_asyncio(out):
    import httpx

    async def fetch():
        await asyncio.sleep(0)
        async with httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client:
            return (await client.get("http://127.0.0.1/b")).json()

    return asyncio.run(fetch())


@case()
def files_written(out):
    (out / "limits.pickle").write_bytes(pickle.dumps(Limits(2)))
    with open(out / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerow(["é", 1])
    shutil.copy(out / "rows.csv", out / "copy.csv")
    return pickle.loads((out / "limits.pickle").read_bytes())


# Exceptions.


@case()
def own_exception(out):
    (out / "before.txt").write_text("kept")
    raise OutOfStock("bolts", 3)


@case()
def exception_of_a_library(out):
    return json.loads("{")


@case()
def missing_file(out):
    return Path("absent.txt").read_text()
