"""A whole Django project."""

import asyncio

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path, reverse

import actors
from tests.runtime.ingress.oracle.apps import note


def form(request):
    files = {name: file.read().decode() for name, file in request.FILES.items()}
    return JsonResponse({"fields": dict(request.POST), "files": files, "url": reverse(form)})


def size(request):
    return HttpResponse(str(len(request.read())))


async def slow(request):
    try:
        note("waiting")
        await asyncio.Future()
    except asyncio.CancelledError:
        note("Django cancelled the view")
        raise


async def lines(request):
    async def generate():
        yield "a"
        yield "b"

    return StreamingHttpResponse(generate())


def fail(request):
    raise ValueError("a bug")


def overloaded(request):
    raise actors.Overloaded("the model is full")


urlpatterns = [path(f"{view.__name__}/", view) for view in (form, size, slow, lines, fail, overloaded)]


def make():
    middleware = ["django.middleware.common.CommonMiddleware"]
    settings.configure(ROOT_URLCONF=__name__, SECRET_KEY="x", ALLOWED_HOSTS=["*"], MIDDLEWARE=middleware)
    return get_asgi_application()
