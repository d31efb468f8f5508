"""The definitions of the tools with which a model reads what left its window."""

from ebbtide_actors.model.message import Json

READ_RESULT, READ_MESSAGES, SEARCH = "tool_result_read", "conversation_read", "conversation_search"
HITS_HEADING = "Found in this conversation, best first:"
RECALL_NAMES = frozenset((READ_RESULT, READ_MESSAGES, SEARCH))


def recall_tools() -> list[Json]:
    """Each tool's name, description and JSON schema, for frameworks that run tools themselves."""

    def tool(name: str, description: str, **properties: Json) -> Json:
        parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        return {"name": name, "description": description, "parameters": parameters}

    return [
        tool(
            READ_RESULT,
            "Read a stored tool result by its trh_ handle, a page at a time.",
            handle={"type": "string"},
            offset={"type": "integer"},
            filter={"type": "string", "description": "Only lines with this text"},
            path={"type": "string", "description": "JSON path, like $.items[0].id"},
        ),
        tool(
            READ_MESSAGES,
            "Read earlier messages of this conversation in full, from the given id on.",
            id={"type": "integer"},
            count={"type": "integer"},
            offset={"type": "integer"},
        ),
        tool(
            SEARCH,
            "Search all of this conversation, tool results included, by keywords or an exact name.",
            query={"type": "string"},
            limit={"type": "integer"},
        ),
    ]
