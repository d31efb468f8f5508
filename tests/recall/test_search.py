"""Search, on every store."""

import pytest

from support.stores.direct import Log, opened

FILLER = "Nothing of note happens in this sentence. " * 40
GAP = ["unrelated"] * 4


@pytest.fixture
def store(any_store_url):
    with opened(any_store_url) as store:
        yield store


def test_words_match_in_any_form_case_and_accent(store):
    log = Log(store, "a", "She was painting sunrises", "", "Un CAFÉ à Zürich", "Привет, мир", "the and of")
    assert log.found("When did she paint the sunrise?") == [0]
    assert log.found("cafe") == log.found("ZÜRICH") == [2]
    assert log.found("привет") == [3]
    assert log.found("of the") == [4]
    assert log.found("absent") == log.found("paint", limit=0) == []


def test_rare_words_and_neighbours_decide_the_order_and_ties_go_to_the_newest(store):
    log = Log(store, "a", "which dog?", "my pet is Rex", *GAP, "my pet is Tom", *GAP, "my pet is Bob")
    assert log.found("pet") == [11, 6, 1]
    assert log.found("pet dog") == [1, 0, 11, 6]
    assert log.found("pet dog", limit=1) == [1]


def test_chinese_is_found_without_spaces(store):
    log = Log(
        store,
        "a",
        "我想订一家北京的酒店",
        "京剧在北方很流行",
        "天气很好。" * 200 + "我养了一只猫",
        "用foo_bar配置",
    )
    assert log.found("北京")[0] == log.found("我要订的酒店在哪里？")[0] == 0
    [hit] = log.search("猫")
    assert hit.index == 2 and "一只猫" in hit.snippet
    assert log.found("foo_bar是什么") == [3]


def test_an_identifier_comes_first_and_shows_in_the_snippet(store):
    lookalikes = {
        "foo_bar.baz": "foo bar baz",
        "v1.2.3": "v1.3.2 v1.2.30 v1.2.3.4",
        "someName": "somename someNames",
        "is_a_the": "the a is",
        "9f86d081884c7d65": "9F86D081884C7D65",
        "--force": "force",
        "->": "- >",
        "d" * 90 + "_1": "1",
    }
    for name, lookalike in lookalikes.items():
        log = Log(store, name, f"{lookalike} {FILLER * 12}({name}). {FILLER}", *[lookalike] * 150)
        for query in (name, f"what was `{name}` again?"):
            first = log.search(query)[0]
            assert (first.index, f"({name})" in first.snippet) == (0, True), query
            assert len(first.snippet) < 320


def test_an_identifier_is_found_inside_a_longer_one_but_not_in_the_json_around_it(store):
    log = Log(store, "a", "commit 9f86d081884c7d65", {"content": "hello", "id": "9f86d08"})
    assert log.found("9f86d08") == [0]


def test_a_huge_conversation_is_scanned_only_where_the_index_points(store, monkeypatch):
    monkeypatch.setattr("ebbtide.recall.search._ALWAYS_SCANNED", 0)
    log = Log(store, "a", "use foo_bar", "commit 9f86d081884c7d65", *["foo bar"] * 1_500)
    assert (log.found("foo_bar")[0], log.found("9f86d08")) == (0, [1])


def test_the_snippet_shows_where_the_words_come_together(store):
    log = Log(store, "a", f"A walrus. {FILLER * 50} Two walruses were running to the Café. {FILLER}")
    assert "walruses were running to the Café" in log.search("walrus runs cafe")[0].snippet


def test_any_query_is_just_text(store):
    log = Log(store, "a", "near and not far", "a\0b \ud800")
    for query in (
        "",
        " ",
        '"',
        "*",
        "a:b",
        "(",
        "'; --",
        "\\",
        "\0",
        "\ud800",
        "%",
        "?",
        "x " * 9_000,
        "x" * 9_000,
    ):
        log.search(query)
    assert log.found('NEAR(far NOT "near" ^ {text}: *') == [0]
    assert log.found(" ".join(f"w{number}" for number in range(400))) == []


def test_another_conversation_is_neither_reached_nor_felt(store):
    log = Log(store, "mine", "red apple", *GAP, "green pear")
    before = log.search("apple pear")
    *_, same_table = [Log(store, str(number)) for number in range(64)]
    same_table.write(*["apple secret_name"] * 20)
    assert len(same_table.found("apple")) == 10
    assert (log.search("apple pear"), log.search("secret_name")) == (before, [])


def test_search_follows_appends_and_truncations(store):
    log = Log(store, "a", "walrus", "otter 你好")
    assert log.found("otter") == [1]
    log.write("badger", truncate=1)
    assert (log.found("otter"), log.found("你好"), log.found("badger"), log.found("walrus")) == (
        [],
        [],
        [1],
        [0],
    )


def test_a_message_with_very_many_words_is_indexed_to_its_end(store):
    log = Log(store, "a", " ".join(f"word{number}abcdefghijkl" for number in range(60_000)) + " walrus")
    assert log.found("Walrus") == [0]
