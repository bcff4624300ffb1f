import re

from examples import boosted_trees


async def test_the_cache_saves_work_and_changes_no_prediction():
    train, held_out = boosted_trees.load_data()
    examples, rounds = len(train[0]), boosted_trees.ROUNDS

    cached = await boosted_trees.fit(train)
    plain = await boosted_trees.fit(train, cached=False)

    assert cached.evaluations == examples * (rounds - 1)
    assert plain.evaluations == examples * sum(range(rounds))
    for ids, bins, _ in (train, held_out):
        ours, theirs = await cached.logits(ids, bins), await plain.logits(ids, bins)
        assert ours.tobytes() == theirs.tobytes()


async def test_it_prints_a_good_held_out_accuracy(capsys):
    await boosted_trees.main()

    printed = re.search(r"held-out accuracy: (\S+) on 142 examples", capsys.readouterr().out)
    assert float(printed[1]) > 0.93
