"""Draws the race as one chart."""

import matplotlib as mpl
from matplotlib.figure import Figure


def draw(ratios, path):
    """`ratios` maps each job to our speed over each peer's."""
    rows = sum(len(peers) + 1 for peers in ratios.values())
    figure = Figure(figsize=(8, 0.19 * rows + 0.7), layout="constrained")
    axes = figure.subplots()
    labels = []
    for job, peers in ratios.items():
        labels.append(job)
        for peer, ratio in peers.items():
            axes.barh(len(labels), ratio - 1, left=1, color="#2b7bba" if ratio >= 1 else "#d9822b")
            text = f" {ratio:.0f}" if ratio >= 10 else f" {ratio:.2g}"
            axes.text(max(ratio, 1), len(labels), text, va="center", size=8)
            labels.append(peer)
    axes.set_yticks(range(rows), labels, size=8)
    for label in axes.get_yticklabels():
        label.set_weight("bold" if label.get_text() in ratios else "normal")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ylim=(rows, -1), xlabel="aiodataset's speed over the peer's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
