"""Renders HTML pages that need no other file, from the Jinja templates in a package's `templates` folder."""

import base64
import functools
import hashlib
from typing import Any

import jinja2


def render(package: str, template: str, **values: Any) -> str:
    """Return the page that a template of `package` makes of `values`. Jinja escapes every string that it inserts."""
    return _environment(package).get_template(template).render(values)


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    """Return a Jinja environment that finds the package's templates, and `page.html`, which they extend."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("finetune.display")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["sha256"] = lambda text: hashlib.sha256(text.encode()).digest()
    environment.filters["thousands"] = "{:,}".format
    return environment
