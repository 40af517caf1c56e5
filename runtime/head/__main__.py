"""The head's process."""

from contextlib import AsyncExitStack

from actors.wire import Site, open_endpoint, use_site
from runtime._daemon import Daemon, explain_bind_failure, run_daemon
from runtime._daemon_specs import HeadSpec, Ready
from runtime._home import Home
from runtime._settings import limits_of
from runtime.head._tree import open_head


async def serve_head(spec: HeadSpec, daemon: Daemon) -> None:
    home = Home(spec.home)
    with home.lock_head(), home.register("head"), use_site(Site(limits=limits_of(spec.settings))):
        token = home.ensure_token()
        async with AsyncExitStack() as stack:
            for port in spec.ports:
                try:
                    endpoint = await stack.enter_async_context(
                        open_endpoint(token, host=spec.host, port=port)
                    )
                    break
                except OSError as error:
                    if port == spec.ports[-1]:
                        raise explain_bind_failure(spec.host, port, "--port", error) from None
            await stack.enter_async_context(open_head(endpoint, spec.settings, home.store))
            home.set_head_url(endpoint.address.url)
            daemon.report(Ready(endpoint.address.url))
            await daemon.stop_requested.wait()


if __name__ == "__main__":
    run_daemon("head", HeadSpec, serve_head)
