"""Strings that are kept beside a conversation or a message, and never sent to a model."""

from collections.abc import Mapping

from .errors import LimitExceeded

Metadata = dict[str, str]
Update = Mapping[str, str | None]  # None removes a key

MOST_KEYS, MOST_CHARACTERS = 64, 16_384

# Keys of ebbtide's own. Applications neither see nor set them.
OWN = "ebbtide."
PARENT = f"{OWN}parent"  # the id of a conversation whose deletion takes this one along
UNNAMED = {f"{OWN}unnamed": ""}  # no application knows its id, so it expires


def shown(metadata: Metadata) -> Metadata:
    return {key: value for key, value in metadata.items() if not key.startswith(OWN)}


def merged(metadata: Metadata, update: Update) -> Metadata:
    result = {key: value for key, value in {**metadata, **update}.items() if value is not None}
    theirs = shown(result)
    if len(theirs) > MOST_KEYS or sum(map(len, (*theirs, *theirs.values()))) > MOST_CHARACTERS:
        raise LimitExceeded(
            f"metadata: may have {MOST_KEYS} keys, and {MOST_CHARACTERS:,} characters in keys and values"
        )
    return result
