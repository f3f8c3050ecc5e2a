"""Sphinx's settings. `make site` runs it on the sources that docs/website gathers."""

import re
import sys

import devsafe

project = "devsafe"
release = devsafe.__version__
root_doc = "README"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]
exclude_patterns = ["_files"]
smartquotes = False  # They would turn the -- of an option into a dash.

myst_heading_anchors = 6
nb_execution_mode = "off"
nb_merge_streams = True
nb_render_markdown_format = "myst"  # so that the links in outputs are resolved too

default_role = "code"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_mock_imports = ["ray", "tensordict", "torchrl", "verl"]
if sys.platform == "win32":
    autodoc_mock_imports.append("fcntl")  # the simulator's
napoleon_numpy_docstring = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
# autodoc imports modules by name, and this one is only an attribute.
sys.modules["devsafe.lab"] = devsafe.lab

html_theme = "furo"
html_title = "devsafe"
html_static_path = ["website/static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
pygments_dark_style = "github-dark"
copybutton_exclude = ".linenos, .gp, .go"
copybutton_selector = "div.highlight pre:not(.cell_output pre)"


def keep_colons(_app, what, _name, _object, _options, lines):
    """napoleon takes all before a colon, as in `cuda:0`, for a result's type. An empty type forestalls that."""
    for number, line in enumerate(lines):
        describes_value = number == 0 and what in ("attribute", "data", "property")
        if line and (describes_value or lines[number - 1] in ("Returns:", "Yields:")):
            lines[number] = re.sub(r"^ *", r"\g<0>: ", line)


def setup(app):
    app.connect("autodoc-process-docstring", keep_colons, priority=100)
