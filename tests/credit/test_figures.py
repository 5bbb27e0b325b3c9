import re
from xml.etree import ElementTree

import matplotlib as mpl

from fairgrid.credit.figures import render_svg


def render_line(title="line", values=(1, 2)):
    return render_svg(lambda figure: figure.subplots().plot(values, "o-"), title, 3, 2)


def test_every_color_has_a_dark_counterpart():
    styles = [element.get("style", "") for element in ElementTree.fromstring(render_line()).iter()]
    declarations = [(style, *pair) for style in styles for pair in re.findall(r"(\w+): (#\w{6})", style)]
    assert len({color for _, _, color in declarations}) == 4  # background, text, grid and line
    assert all(f"{name}: light-dark({color}, #" in style for style, name, color in declarations)


def test_figures_can_share_a_page():
    svgs = render_line(), render_line(values=(3, 1))
    first_ids, second_ids = (set(re.findall(r' id="([^"]+)"', svg)) for svg in svgs)
    assert first_ids == set(re.findall(r'(?:href="|url\()#(\w+)', svgs[0])) and len(first_ids) > 1
    assert not first_ids & second_ids and "<style" not in svgs[0]


def test_rendering_ignores_and_preserves_rc_params():
    expected = render_line("<&>")
    with mpl.rc_context({"svg.fonttype": "path", "lines.linewidth": 9}):
        assert render_line("<&>") == expected
        assert (mpl.rcParams["svg.fonttype"], mpl.rcParams["axes.grid"]) == ("path", False)
    assert ElementTree.fromstring(expected)[0].text == "<&>"
