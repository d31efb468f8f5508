"""Which words count as exact names."""

from ebbtide_actors.compactor.checkpoint.names import names_in


def test_a_name_is_a_word_that_could_not_be_guessed():
    text = (
        f"Ordinary lowercase words. See parse_row, --dry-run, rowCount, v1.2.3. 在parse_row里 a_b {'x1' * 41}"
    )
    assert names_in(text) == ["parse_row", "dry-run", "rowCount", "v1.2.3"]


def test_a_long_text_gives_its_names_whole():
    names = [f"setting_{number}_of_many" for number in range(10_000)]
    assert names_in(" ".join(names)) == names
