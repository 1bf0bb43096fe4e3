"""From the notebooks to the site. Needs the `book` extra."""

import importlib.util

from healthattn.errors import HealthattnError

# The first statement of the kernels and of Jupyter Book. At Python's default threshold, the garbage collector spends
# over a second in each on traversing the libraries' long-lived objects.
RAISE_GC_THRESHOLD = "__import__('gc').set_threshold(100_000)"


def require_book_tools() -> None:
    """Raise a `HealthattnError` with installation advice if the `book` extra is missing."""
    module_names = ("jupytext", "papermill", "jupyter_book", "sphinx_revealjs", "pypdf")
    if missing := [name for name in module_names if not importlib.util.find_spec(name)]:
        raise HealthattnError(
            f"This command needs the book tools ({', '.join(missing)} not found). Install healthattn again with the "
            "extra [book], for instance `pip install '.[book]'` in a checkout."
        )
