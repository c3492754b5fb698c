from tests.docs.passes_page import PAGE, current_text


def test_the_page_of_passes_matches_the_rules():
    assert PAGE.read_text(encoding="utf-8") == current_text(), "run `make docs`"
