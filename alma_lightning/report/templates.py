"""Filling the pages. Whatever a user wrote stays text."""

import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from alma_lightning.report import audits, findings, verdict, words


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def prose(message: str) -> Markup:
    """A message with its `code` marked up. What stands in quotes is a user's, and stays as it is."""
    parts = re.split(r'("[^"]*"|`[^`]+`)', message)
    marked = (Markup("<code>%s</code>") % part[1:-1] if re.fullmatch("`.+`", part) else escape(part) for part in parts)
    return Markup().join(marked)


@cache
def _templates() -> Environment:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    templates.filters.update(share=words.share, money=words.money, signed=verdict.signed, span=words.span)
    templates.filters.update(count="{:,.0f}".format, prose=prose)
    templates.globals.update(audits=audits, words=words, findings=findings, verdict=verdict)
    templates.globals["table"] = vars(templates.get_template("table.html").module)["table"]
    return templates
