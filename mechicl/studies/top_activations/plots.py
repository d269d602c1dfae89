"""The pictures that excite a unit most."""

from matplotlib.figure import Figure

from mechicl.errors import MechiclError
from mechicl.studies.top_activations.study import TopActivations


def plot_top_activations(found: TopActivations) -> Figure:
    if found.pictures is None:
        raise MechiclError(
            "That model holds embeddings, not pixels, so there are no pictures: load it with data='omniglot', or read "
            "the result's images and labels."
        )
    columns, pictures = max(len(found.images), len(found.labels)), iter(found.pictures.float())
    figure = Figure(figsize=(max(1.2 * columns, 6), 4.2), layout="constrained")
    figure.suptitle(f"{found.hook}: mean {found.mean:z.2f}, standard deviation {found.std:.2f}", size=10)
    rows = {"The images that excite it most": found.images, "The labels, each drawn as its class": found.labels}
    for part, (title, row) in zip(figure.subfigures(2, 1, squeeze=False)[:, 0], rows.items(), strict=True):
        part.suptitle(title, size=10)
        for index, each in enumerate(row):
            ax = part.add_subplot(1, columns, index + 1)
            ax.imshow(next(pictures).numpy(), cmap="gray", vmin=0, vmax=1)
            rank = "held out" if each["rank"] is None else f"rank {each['rank']:,}"
            ax.set(xticks=[], yticks=[], xlabel=f"{each['activation']:z.2f}\n{rank}")
    return figure
