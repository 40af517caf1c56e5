"""The entry point of the key store's process."""

import logging
from functools import partial

import trio

from runtime.base._home import Home
from runtime.base._tls import load_tls, tls_from_environment
from runtime.base._waiting import first_of
from runtime.base.logs._format import log_as_json
from runtime.daemon._process import DaemonControl, run_daemon
from runtime.key_store._tree import open_key_store
from runtime.model._daemons import KeyStoreSpec, Ready
from runtime.store._actors import SqliteSetup


async def serve_key_store(spec: KeyStoreSpec, daemon: DaemonControl) -> None:
    home = Home(spec.home)
    if spec.settings.json_logs:
        log_as_json("store", None)
    setup, tls = SqliteSetup(home.key_store), load_tls(tls_from_environment())
    async with open_key_store(setup, spec.settings, home.ensure_token(), host=spec.host, tls=tls) as address:
        with home.register("store", url=address.url, id=str(address.id), host=spec.host):
            logging.getLogger("runtime").info("serving %s at %s", setup.path, address.url)
            daemon.report(Ready(address.url))
            tethers = [] if spec.tether is None else [partial(trio.lowlevel.wait_readable, spec.tether)]
            await first_of(daemon.stop_requested.wait, *tethers)


if __name__ == "__main__":
    run_daemon("store", KeyStoreSpec, serve_key_store)
