import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_loop.py"


def test_the_model_learns_and_the_run_is_reproducible(capsys):
    outputs = []
    for _ in range(2):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        outputs.append(capsys.readouterr().out)

    epochs = re.findall(r"loss ([\d.]+), held-out accuracy ([\d.]+)", outputs[0])
    (first_loss, _), (last_loss, accuracy) = epochs[0], epochs[-1]
    assert outputs[0] == outputs[1]
    assert float(last_loss) < float(first_loss) / 2
    assert float(accuracy) > 0.9
