"""The word index on PostgreSQL: each message's distinct stems.

There is no GIN index, whose lists would mix all conversations: a search reads its own conversation's rows.
"""

from collections.abc import Iterator, Sequence

from . import words
from .database import END, Transaction, ident, span

SCHEMA = (
    # The built-in English dictionary drops stop words, of which an identifier may consist.
    "CREATE TEXT SEARCH DICTIONARY ebbtide_stem (TEMPLATE = pg_catalog.snowball, LANGUAGE = english)",
    "CREATE TABLE ebbtide_words (id BIGINT, part INTEGER, stems TSVECTOR NOT NULL, PRIMARY KEY (id, part))",
)
_PER_ROW = 2_000  # words of at most 320 bytes, under a tsvector's limit of 1 MB
_STEM = "CASE WHEN word ~ '^[a-z0-9]+$' THEN (ts_lexize('ebbtide_stem', word))[1] ELSE word END"


class PostgresWords:
    def prepare(self, text: str) -> str:
        found = words.distinct(text)
        return "\n".join(" ".join(found[at : at + _PER_ROW]) for at in range(0, len(found), _PER_ROW))

    def add(self, transaction: Transaction, key: int, texts: Sequence[tuple[int, str]]) -> None:
        rows = [(ident(key, index), *part) for index, text in texts for part in enumerate(text.splitlines())]
        for start in range(0, len(rows), 512):
            transaction.run(
                "INSERT INTO ebbtide_words SELECT id, part, "
                f"array_to_tsvector(ARRAY(SELECT {_STEM} FROM unnest(string_to_array(line, ' ')) AS word)) "
                "FROM unnest(?::bigint[], ?::integer[], ?::text[]) AS v (id, part, line)",
                [list(column) for column in zip(*rows[start : start + 512], strict=True)],
            )

    def remove(
        self, transaction: Transaction, key: int, start: int, texts: Iterator[tuple[int, str | None]]
    ) -> None:
        transaction.run("DELETE FROM ebbtide_words WHERE id >= ? AND id < ?", span(key, start))

    def purge(self, transaction: Transaction, key: int) -> None:
        """That is left to VACUUM."""

    def matches(self, transaction: Transaction, key: int, terms: Sequence[str]) -> list[list[int]]:
        if not terms:
            return []
        sql = f"SELECT {_STEM} FROM unnest(?::text[]) WITH ORDINALITY AS v (word, place) ORDER BY place"
        queries = [f"'{stem}'" for (stem,) in transaction.fetch(sql, [list(terms)])]
        column = f"string_agg((id & {END})::text, ',') FILTER (WHERE stems @@ ?::tsquery)"
        sql = f"SELECT {', '.join([column] * len(terms))} FROM ebbtide_words WHERE id >= ? AND id < ?"
        [found] = transaction.fetch(sql, [*queries, *span(key)])
        return [sorted({int(index) for index in line.split(",")}) if line else [] for line in found]
