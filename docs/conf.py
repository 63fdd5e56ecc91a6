"""Sphinx settings. The manual is built against the installed package."""

import os
from typing import Any

from docutils import nodes

import pykvcore

# The docstrings are in the compiled modules, not in their stubs.
os.environ["SPHINX_AUTODOC_IGNORE_NATIVE_MODULE_TYPE_STUBS"] = "1"

project = "pykvcore"
release = pykvcore.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.doctest", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]

default_role = "py:obj"
myst_heading_anchors = 3
smartquotes_action = "D"

autodoc_member_order = "groupwise"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"pykvcore {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["wide.css"]


def _mark_examples(app: Any, doctree: nodes.document) -> None:
    """Makes a doctest of each fenced block that opens with a prompt, so that pages stay plain Markdown."""
    for block in doctree.findall(nodes.literal_block):
        if block.astext().startswith(">>>"):
            # The blank line before the closing fence is there for `python -m doctest`.
            block.rawsource = block.astext().rstrip()
            block[:] = [nodes.Text(block.rawsource)]
            block["testnodetype"], block["language"] = "doctest", "pycon"


def _spell_defaults(app: Any, *details: Any) -> tuple[str | None, str | None]:
    """Shows the least scale as the manual writes it, and not in seventeen digits."""
    *_, signature, result = details
    return signature and signature.replace(repr(2**-126), "2**-126"), result


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", _spell_defaults)
    app.connect("doctree-read", _mark_examples)
