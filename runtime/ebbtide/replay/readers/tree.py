"""Logs in which each record names its parent, so that going back leaves the old branch in the file."""

from ebbtide_actors.model.message import Json


def last_branch(records: list[Json], id_key: str, parents: list[object], leaf: int) -> set[int]:
    """The positions from `leaf` up to a record whose parent is None.

    A record whose parent is not in the file follows the record before it.
    """
    places = {str(record.get(id_key)): at for at, record in reversed(list(enumerate(records)))}
    branch: set[int] = set()
    at = earliest = leaf
    while at >= 0:
        branch.add(at)
        if parents[at] is None:
            break
        earliest = min(earliest, at)
        parent = places.get(str(parents[at]))
        at = earliest - 1 if parent is None or parent in branch else parent
    return branch
