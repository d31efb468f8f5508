"""Short labels for the long folders that most calls repeat."""

import re
from collections import Counter
from collections.abc import Iterable

_FOLDER = re.compile(r"(?<![\w./\\:~\]-])(?:[A-Z]:|~)?(?:[/\\][\w.@+-]+){2,24}")
_MOST, _LEAST_USES = 3, 6
_LABEL = 10  # characters


class Folders:
    """They stand only in our own description of a call, never in quoted text."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._labels: list[tuple[str, re.Pattern[str], str]] = []
        paths = Counter(path for source in sources for path in _FOLDER.findall(source))
        for number in range(1, _MOST + 1):
            uses = Counter[str]()
            for path, times in paths.items():
                for end in re.finditer(r"(?<=.)[/\\]|$", path):
                    uses[path[: end.start()]] += times
            folder = max(uses, key=lambda name: (uses[name] - 2) * (len(name) - _LABEL), default="")
            if uses[folder] < _LEAST_USES or len(folder) < 2 * _LABEL:
                break
            pattern = re.compile(rf"(?<![\w./\\-]){re.escape(folder)}(?![\w.@+-])")
            self._labels.append((folder, pattern, f"[path{number}]"))
            paths = Counter({path: times for path, times in paths.items() if not pattern.match(path)})

    def shorten(self, source: str) -> str:
        for folder, pattern, label in self._labels:
            source = pattern.sub(label, source) if folder in source else source
        return source

    def legend(self) -> str:
        meanings = "; ".join(f"{label} is {folder}" for folder, _, label in self._labels)
        return meanings and f"In this record of calls, {meanings}. Write them out in your own calls."
