"""A plot of the lineage of POET's niches, and of the transfers between them."""

import textwrap
from typing import TYPE_CHECKING

from rlkit.evolution import Niche, PoetState

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TRANSFER_COLOURS = {"direct": "C0", "proposal": "C1"}
_PARENT_LINE_COLOUR = "0.4"
_MAX_HEIGHT_INCHES = 200  # matplotlib limits an image to 2**16 pixels per side.


def draw_tree(state: PoetState) -> "Figure":
    """Plot the niches' family tree.

    Each niche has a row below its parent's, with a line over the iterations in which it was active.
    Arrows show the transfers that were not vetoed.

    Args:
        state: The state to plot.

    Returns:
        A matplotlib figure.

    Examples:
        >>> from rlkit.evolution import Niche, PoetState
        >>> from rlkit.experiment.populations import draw_tree
        >>> niches = (Niche({"slope": 0.0}, seed=0), Niche({"slope": 0.5}, 1, parent=0, born=3))
        >>> figure = draw_tree(PoetState(seed=0, iteration=5, niches=niches))
        >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
        ['niche 0', 'niche 1']
    """
    from matplotlib.figure import Figure

    rows = {index: row for row, index in enumerate(_order_depth_first(state.niches))}
    height_inches = min(1.4 + 0.45 * len(rows), _MAX_HEIGHT_INCHES)
    figure = Figure((10, height_inches), layout="constrained")
    axes = figure.add_subplot()
    _plot_niches(axes, state, rows)
    _plot_transfers(axes, state, rows)
    _label_axes(axes, state, rows)
    _add_legend(figure)
    return figure


def _order_depth_first(niches: tuple[Niche, ...]) -> list[int]:
    """Return niche indices, younger siblings first, so no parent line crosses another niche's."""
    order: list[int] = []
    for index, niche in enumerate(niches):
        if niche.parent is None:
            order.append(index)
        else:
            order.insert(order.index(niche.parent) + 1, index)
    return order


def _plot_niches(axes: "Axes", state: PoetState, rows: dict[int, int]) -> None:
    for index, row in rows.items():
        niche = state.niches[index]
        end = state.iteration if niche.retired is None else niche.retired
        axes.plot([niche.born, end], [row, row], "k-o", markevery=[0], markersize=5)
        if niche.parent is not None:
            parent_row = rows[niche.parent]
            axes.plot([niche.born] * 2, [parent_row, row], color=_PARENT_LINE_COLOUR, linewidth=1)
        if niche.retired is not None:
            axes.plot(end, row, "kx")


def _plot_transfers(axes: "Axes", state: PoetState, rows: dict[int, int]) -> None:
    for transfer in state.transfers:
        if transfer.vetoed:
            continue
        axes.annotate(
            "",
            xy=(transfer.iteration, rows[transfer.target]),
            xytext=(transfer.iteration, rows[transfer.source]),
            arrowprops={
                "arrowstyle": "-|>",
                "connectionstyle": "arc3,rad=0.15",
                "color": _TRANSFER_COLOURS[transfer.kind],
            },
        )


def _label_axes(axes: "Axes", state: PoetState, rows: dict[int, int]) -> None:
    from matplotlib.ticker import MaxNLocator

    ticks = list(rows.values())
    axes.set_yticks(ticks, [f"niche {index}" for index in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    summaries = [_format_summary(state.niches[index]) for index in rows]
    summary_axis = axes.secondary_yaxis("right")
    summary_axis.set_yticks(ticks, summaries, fontsize=7)
    summary_axis.tick_params(length=0)
    summary_axis.spines[:].set_visible(False)
    axes.set_xlabel("iterations")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def _add_legend(figure: "Figure") -> None:
    from matplotlib.lines import Line2D

    handles = {"child of": Line2D([], [], color=_PARENT_LINE_COLOUR, linewidth=1)}
    for kind, colour in _TRANSFER_COLOURS.items():
        handles[f"{kind} transfer"] = Line2D([], [], color=colour, marker=">")
    handles["retired"] = Line2D([], [], color="k", marker="x", linestyle="")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)


def _format_summary(niche: Niche) -> str:
    """Format the best score and the non-zero config values, escaped for matplotlib."""
    config_text = " ".join(f"{name}={value:g}" for name, value in niche.config.items() if value)
    score_text = "" if niche.best_score is None else f"best {niche.best_score:.1f}"
    return textwrap.fill(f"{score_text}   {config_text}".strip(), 60).replace("$", r"\$")
