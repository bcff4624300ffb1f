"""In a notebook, a dataset shows its plan."""

from html.parser import HTMLParser

import pytest

from ops.plan import Op
from pipeline import Dataset


class Page(HTMLParser):
    def __init__(self, dataset):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(dataset._repr_html_().encode().decode())
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_it_shows_the_plan_and_the_spec():
    dataset = Dataset.range(9).batch(2)

    assert Page(dataset).text == f"Dataset of {dataset.element_spec}\n{dataset.explain()}"


def test_it_runs_nothing(tmp_path):
    calls, items = [], iter([1, 2])
    dataset = Dataset.from_iterable(items).concatenate(Dataset.from_text(tmp_path / "missing"))

    assert "from_text" in Page(dataset.map(calls.append)).text
    assert (calls, list(items)) == ([], [1, 2])


@pytest.mark.parametrize("name", ["</pre><script>alert(1)</script>", "&lt;", "<!--", "a\n\ud800"])
def test_names_stay_text(name):
    dataset = Dataset.from_tensor_slices({name: [1]}, name=name)

    page = Page(dataset)

    assert page.tags == ["pre", "b"]
    assert page.text == f"Dataset of {dataset.element_spec}\n{dataset.explain()}"


def test_a_long_plan_keeps_its_ends():
    dataset = Dataset.range(9)
    for number in range(199):
        dataset = dataset.prefetch(1, name=f"stage{number}")

    lines, whole = Page(dataset).text.splitlines()[1:], dataset.explain().splitlines()

    assert lines == [*whole[:30], f"... {len(whole) - 60} more: see explain()", *whole[-30:]]


def test_a_plan_that_cannot_be_drawn_falls_back_on_repr(monkeypatch):
    monkeypatch.setattr(Op, "explained", lambda _: 1 / 0)

    assert Dataset.range(3)._repr_html_() is None
