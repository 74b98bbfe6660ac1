import sys
from pathlib import Path
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).parents[3] / "benches" / "torch"))
import loops_page
from pages import Page, Section


def test_a_section_is_replaced_in_place_unless_it_has_more_rows(tmp_path, capsys):
    page = Page(tmp_path / "new" / "page.md", "# Title\n")
    page.update(Section("One", [{"a": "1"}, {"a": "2"}]))
    page.update(Section("Two", [{"a": "3"}], "A card.", "A remark."))
    page.update(Section("One", [{"a": "4"}, {"b": "5|6"}]))
    page.update(Section("One", [{"a": "7"}]))
    assert 'keeps "One"' in capsys.readouterr().err
    assert page.path.read_text() == (
        "# Title\n\n## One\n\n| a | b |\n| --- | --- |\n| 4 |  |\n|  | 5&#124;6 |\n"
        "\n## Two\n\nA card.\n\n| a |\n| --- |\n| 3 |\n\nA remark.\n"
    )


def test_the_summary_and_the_plot_follow_the_tables_on_the_page(tmp_path):
    page = loops_page.inside(tmp_path)
    rows = [
        {"Loop": "a<b", "Forward speed-up": "0.5", "Training speed-up": "3"},
        {"Loop": "capped", "Forward speed-up": "200"},
        {"Loop": "broken", "Forward": "failed"},
    ]
    page.update(Section(loops_page.heading("small"), rows))
    loops_page.summarise(page, ["small", "absent"])
    assert [list(row.values()) for row in page.rows("Summary")] == [
        ["small", "2", "5.0", "0.5", "3.0", "3.0"]
    ]
    labels = set(ElementTree.parse(tmp_path / loops_page.PLOT).getroot().itertext())
    assert {"small", "a<b", "capped", "1×", "100×"} <= labels and "broken" not in labels
