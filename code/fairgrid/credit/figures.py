"""Matplotlib figures as SVG text that follows the viewer's light or dark theme. Import this module on use."""

import hashlib
import io
import re
import threading
import warnings
from collections.abc import Callable
from html import escape
from typing import Any

import matplotlib.rcsetup
import matplotlib.style
from matplotlib.figure import Figure

# Draw with these colours. `render_svg` gives each one its counterpart in the dark theme.
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1b2027", "#5d6673", "#e1e4e9"
SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#b0508c", "#a87400", "#6f52c9")
_DARK_COLORS = {
    TEXT_COLOR: "#e7eaef",
    MUTED_COLOR: "#9aa4b2",
    GRID_COLOR: "#303641",
    "#ffffff": "#1d2128",
} | dict(zip(SERIES_COLORS, ("#56b4e9", "#f5935a", "#4fd1a5", "#e39cc6", "#e6b84a", "#ab97f0"), strict=True))
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fairgrid",  # deterministic element ids
    "text.parse_math": False,  # a user's label may contain dollar signs
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    "figure.constrained_layout.use": True,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": "medium",
    "axes.facecolor": "none",
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=SERIES_COLORS),
    "legend.frameon": False,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
    **dict.fromkeys(("grid.color", "axes.edgecolor", "xtick.color", "ytick.color"), GRID_COLOR),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), TEXT_COLOR),
}
_STYLE_LOCK = threading.RLock()  # Matplotlib reads `svg.fonttype` only from the process-wide rcParams


def sanitize_label(text: str) -> str:
    """Replace the characters that XML forbids with spaces."""
    return re.sub(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)


def _add_dark_color(match: re.Match[str]) -> str:
    """Repeat a CSS declaration with `light-dark`. A viewer that lacks that function uses the first."""
    name, color = match.groups()
    return (
        f"{match[0]}; {name}: light-dark({color}, {_DARK_COLORS[color]})"
        if color in _DARK_COLORS
        else match[0]
    )


def render_svg(draw: Callable[[Figure], object], title: str, width: float, height: float) -> str:
    """Draw a figure and return one `<svg>` element, valid both as a file and inline in HTML.

    Args:
        draw: Adds axes to the figure. Text from users must pass through `sanitize_label`.
        title: The accessible name.
        width: The width in inches.
        height: The height in inches.

    Returns:
        The SVG text, which depends only on the drawing. The caller's rcParams are ignored and preserved.
    """
    buffer = io.StringIO()
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the viewer's fonts draw the text
        draw(figure := Figure((width, height)))
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    # Inline in a page, the stylesheet would apply to every element, and ids would collide between figures.
    svg = re.sub(r"<style.*?</style>|(?<=<g) id=\"[^\"]*\"", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    id_prefix = "f" + hashlib.sha256((title + svg).encode(errors="replace")).hexdigest()[:8]

    def rewrite_tag(match: re.Match[str]) -> str:
        tag = re.sub(r'( id="|href="#|url\(#)', rf"\1{id_prefix}", match[0])
        return re.sub(r"(fill|stroke): (#[0-9a-f]{6})", _add_dark_color, tag)

    root_tag, body = re.sub("<[^>]+>", rewrite_tag, svg).split(">", 1)
    attributes = 'role="img" style="color-scheme: light dark" stroke-linejoin="round"'
    return f"{root_tag} {attributes}><title>{escape(sanitize_label(title))}</title>{body}"
