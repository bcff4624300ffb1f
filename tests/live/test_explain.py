import re

import pytest

from pipeline import AUTOTUNE, Dataset
from tests.live.feeds import taking


def test_it_shows_what_is_fused_and_where_it_runs():
    dataset = (
        Dataset.counter()
        .map(abs, executor="inline")
        .filter(bool, executor="inline")
        .map(str, executor="thread")
        .map(taking(0))
        .map(taking(0), AUTOTUNE, retries=2, name="fetch")
        .prefetch()
    )
    assert dataset.explain().splitlines()[1:] == [
        "map(abs) + filter(bool) [fused, inline]",
        "map(str) [thread]",
        "map(work) [task]",
        "fetch [num_parallel_calls=AUTOTUNE, executor=task, retries=2]",
        "prefetch [buffer_size=AUTOTUNE]",
    ]


async def test_where_a_function_runs_does_not_change_with_its_runs():
    dataset = Dataset.range(2000).map(str).prefetch().map(str.strip)
    before = dataset.explain()
    await dataset.drain()

    assert dataset.explain() == before
    assert "map(str) [thread]" in before
    assert "map(strip) [inline]" in before


def boxes_and_arrows(dataset):
    header, *lines = dataset.explain("mermaid").splitlines()
    assert header == "flowchart TD"
    boxes, arrows = {}, []
    for line in lines:
        if box := re.fullmatch(r' +(s\d+)\["([^"]*)"\]', line):
            boxes[box[1]] = box[2]
        else:
            start, arrow, end = line.split()
            arrows.append(f"{boxes[start].split()[0]} {arrow} {boxes[end].split()[0]}")
    return list(boxes.values()), arrows


def test_several_inputs_are_indented_in_text_and_joined_in_a_diagram():
    left, right = Dataset.range(1, name="a").skip(1), Dataset.range(1, name="b")
    dataset = Dataset.zip(left, right)
    lines = [line.partition(" [")[0] for line in dataset.explain().splitlines()]
    assert lines == ["+ a", "| skip", "+ b", "zip"]
    assert boxes_and_arrows(dataset)[1] == ["a --> skip", "skip --> zip", "b --> zip"]


def test_a_branch_leads_away_from_its_tap():
    dataset = Dataset.range(1).tap(lambda copy: copy.skip(1)).take(1)
    lines = [line.partition(" [")[0] for line in dataset.explain().splitlines()]
    assert lines == ["range", "tap", "> tapped", "> skip", "take"]
    assert sorted(boxes_and_arrows(dataset)[1]) == [
        "range --> tap",
        "tap --> take",
        "tap -.-> tapped",
        "tapped --> skip",
    ]


@pytest.mark.parametrize(
    "name",
    [
        'a"] --> b["c',
        "<b>bold</b> &amp; #35;",
        "`code` *stars* __init__ _x_ ~~y~~ $$z$$",
        "%%{init: {}}%% fa:fa-user",
        "1. first",
        "2) second",
        "+ item",
        "    indented",
        "www.example.com",
        "wind direction TB",
        "größe 名前",
    ],
)
def test_a_name_stays_text_in_a_diagram(name):
    (_, box), arrows = boxes_and_arrows(Dataset.range(1).map(abs, executor="inline", name=name))
    assert len(arrows) == 1
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), box) == f"{name} [inline]"
    markup = r"[<>&`*~$%:#\[\]]|\b_|_\b|^[ +\d]|www\.|direction\s"
    assert not re.search(markup, re.sub(r"#\d+;", "?", box))


def test_a_name_cannot_add_a_line():
    dataset = Dataset.range(1, name="one\ntwo")
    assert len(dataset.explain().splitlines()) == 1
    assert len(dataset.explain("mermaid").splitlines()) == 2
