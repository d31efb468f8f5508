"""Opens the store and the conversation that the user named."""

from ebbtide_actors.model.errors import Error

from .. import Conversation, Runtime


def open_store(store: str) -> Runtime:
    return Runtime(store, read_only=True)


async def find(runtime: Runtime, id: str) -> Conversation:
    chat = await runtime.get(id)
    if chat is None:
        raise Error(f"the store has no conversation {id!r}; `ebbtide inspect STORE` lists those that it has")
    return chat
