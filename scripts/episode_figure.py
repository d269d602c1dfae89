"""Draw the README's picture of one episode, from synthetic glyphs."""

from pathlib import Path

from matplotlib.figure import Figure

from mechicl.task.images.glyphs import draw_glyphs

_CLASSES = [0, 1, 1, 0, 1, 0, 0, 1, 0]
_LABELS = ["917", "42"]


def main() -> None:
    drawings = draw_glyphs(28, 6).pixels.view(6, 20, 28, 28)[[1, 5]]
    figure = Figure(figsize=(10, 1.9), layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=(8, 1.1))
    context = figure.add_subfigure(grid[0])
    query = figure.add_subfigure(grid[1])
    context.suptitle("the context: eight images, each followed by its label")
    query.suptitle("the query")
    for slot, ax in enumerate([*context.subplots(1, 8), query.subplots()]):
        ax.imshow(drawings[_CLASSES[slot], slot].numpy(), cmap="gray", interpolation="bicubic")
        ax.set(xticks=[], yticks=[])
        ax.set_xlabel(
            _LABELS[_CLASSES[slot]] if slot < 8 else "?", size=14, color=f"C{_CLASSES[slot]}" if slot < 8 else "k"
        )
    figure.savefig(Path(__file__).parent.parent / "docs" / "figures" / "episode.png", dpi=90)


if __name__ == "__main__":
    main()
