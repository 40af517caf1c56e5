"""Listing and deleting a deployment's keys. Neither needs the deployment to exist."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing

from actors import wire
from runtime.base._checks import check_name
from runtime.client.keyed._store import key_store_of
from runtime.client.session._session import ClusterSession
from runtime.model.keyed._envelope import DELETE_CODEC, DELETE_METHOD
from runtime.model.keyed._keys import decode_key, encode_key
from runtime.services._key_store import KeyStoreService

_PAGE_KEYS = 1000
_DELETE = wire.CallerMethod(DELETE_METHOD, DELETE_CODEC, idempotent=True)


def open_keys(
    session: ClusterSession, name: str, prefix: str
) -> AbstractAsyncContextManager[AsyncIterator[str]]:
    check_name(name)
    return aclosing(_page_through(session, name, b"" if prefix == "" else encode_key(prefix, "prefix")))


async def _page_through(session: ClusterSession, name: str, prefix: bytes) -> AsyncGenerator[str, None]:
    store, after = await key_store_of(session), b""
    while page := await store.list_keys(name, prefix, after, _PAGE_KEYS):
        for key in page:
            yield decode_key(key)
        after = page[-1]


async def delete_key(session: ClusterSession, name: str, key: str) -> None:
    check_name(name)
    encoded = encode_key(key)
    handle, store = session.routers.target(name, key), await key_store_of(session)
    await handle.learn_replicas()
    if (table := handle.routing.table) is not None and table.keyed and table.members:
        await _remove_posts(store, name, encoded)
        # The owner may have the key in memory, so the deletion takes its turn there like any other change.
        await wire.call_target(handle, _DELETE, (), {})
    else:
        await store.delete_key(name, encoded)


async def _remove_posts(store: KeyStoreService, name: str, key: bytes) -> None:
    """A turn that deletes its key leaves these, since nobody has asked it to lose another key's messages."""
    while True:
        contents = await store.read_key(name, key)
        posts = [each.id for each in contents.pending if each.timer is None]
        for id in posts:
            await store.remove_pending(name, id)
        if not (posts and contents.has_more):
            return
