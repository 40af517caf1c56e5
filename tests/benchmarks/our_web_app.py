"""The FastAPI app as a deployment. It is kept apart, so that the other suites do not import FastAPI."""

import actors
import runtime
from tests.benchmarks.timing import IN_FLIGHT
from tests.benchmarks.web_app import make_app


class WebApp(actors.Actor, loop="asyncio", concurrency=IN_FLIGHT):
    @runtime.asgi
    def app(self):
        return make_app()
