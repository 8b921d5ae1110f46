"""Serves the static files of the status page.

The files hold no data about the cluster. The page fetches that with the reader's token.
"""

from importlib import resources

from byways.observe.http import Response

_SCRIPTS = ("page", "charts", "parts", "recovery", "slices")
FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{n}.js": (f"{n}.js", "text/javascript") for n in _SCRIPTS},
}


def page_file(path: str) -> Response:
    name, kind = FILES[path]
    content = (resources.files(__package__) / "static" / name).read_bytes()
    return Response(content, f"{kind}; charset=utf-8")
