"""What all figures share: a palette for colour-blind readers (Okabe and Ito), and users' text as plain text."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

BLUE, ORANGE, GREEN, RED, PINK, SKY, BLACK, GREY = PALETTE = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#999999",
)  # fmt: skip
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # the browser has letters that matplotlib's font lacks
    "svg.hashsalt": "alma",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "axes.prop_cycle": cycler(color=PALETTE, marker=list("osD^vP*X")),
    "lines.markersize": 4,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def embedded(figure: Figure) -> str:
    """As the source of an <img>, inside which no script can run."""
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None})
    return data_url(content.getvalue(), "svg+xml")


def data_url(content: bytes, form: str) -> str:
    return f"data:image/{form};base64,{base64.b64encode(content).decode()}"
