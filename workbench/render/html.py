"""The answer as HTML. Templates escape everything, and the user's text only ever stands in `code`, which no page typesets."""

import base64
import json
from functools import cache, lru_cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from workbench.render.card import Answer, pieces
from workbench.render.picture import layout
from workbench.render.text import MOST_CARDS


@cache
def asset(name: str) -> str:
    return (resources.files("workbench.render") / "static" / name).read_text(encoding="utf-8")


def plotly_script() -> str:
    return (resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def view_script() -> str:
    """The explorer's modules as one, since neither a widget nor an offline page can import files."""
    return "\n".join(asset(name) for name in ("axis.js", "figures.js", "details.js", "view.js"))


def _sentence(text: str) -> Markup:
    return Markup().join(Markup("<code>{}</code>").format(part) if users else part for part, users in pieces(text))


_LEXER, _FORMATTER = PythonLexer(stripnl=False, ensurenl=False), HtmlFormatter(nowrap=True, classprefix="awb-")


@lru_cache(maxsize=512)
def _highlighted(code: str) -> Markup:
    return Markup(highlight(code[:400], _LEXER, _FORMATTER).rstrip("\n"))


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("workbench.render"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"sentence": _sentence, "python": _highlighted}
    return environment.get_template(name)


def cards(answer: Answer) -> Markup:
    style = Markup(asset("card.css"))
    return Markup(_template("cards.html").render(answer=answer, most=MOST_CARDS, style=style))


def picture(scene: dict[str, Any], key: str) -> Markup:
    """The grid as an image, which a saved notebook shows with no kernel, no script and no trust."""
    if not scene["cells"]:
        return Markup()
    drawing = _template("picture.svg").render(layout(scene))
    data = base64.b64encode(drawing.encode()).decode()
    image = Markup('<img alt="The graph by source line and iteration" src="data:image/svg+xml;base64,{}">').format(data)
    return Markup('<div data-awb-picture="{}" style="overflow-x:auto">{}</div>').format(key, image)


def page(answer: Answer, scene: dict[str, Any]) -> str:
    """One file that steps through the run with no kernel and no network."""
    data = json.dumps(scene, separators=(",", ":")).replace("<", "\\u003c")
    return _template("page.html").render(
        cards=cards(answer),
        picture=picture(scene, "page"),
        style=Markup(asset("explorer.css")),
        scene=Markup(data),
        plotly=Markup(plotly_script().replace("</script", "<\\/script")),
        script=Markup(view_script() + asset("page.js")),
    )
