"""Each notebook, from top to bottom, in its toy setting."""

import os
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.toys import ROOT

NOTEBOOKS = {
    "decode": ["drafted, and accepted", "bypassed for the last", "True", "x plain"],
    "study": ["Verdict", "At matched positions", "of the time in think", "measured prior"],
    "extend": ["verify ms", "MODELLED", "one more", "OneMore"],
    "train": ["accepted, prompts", "Calibration error", "drafted; think"],
}


def test_every_notebook_is_run_and_none_is_stored_with_outputs():
    paths = sorted((ROOT / "colab").glob("*.ipynb"))
    assert [path.stem for path in paths] == sorted(NOTEBOOKS)
    assert not any(cell.get("outputs") for p in paths for cell in nbformat.read(p, 4).cells)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs(name, tmp_path):
    notebook = nbformat.read(ROOT / f"colab/{name}.ipynb", 4)
    install = next(cell for cell in notebook.cells if cell.cell_type == "code")
    install.source = install.source.replace('".."', repr(str(ROOT)))  # as in Colab's form
    settings = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    nbclient.NotebookClient(notebook).execute(cwd=str(tmp_path), env=os.environ | settings)
    nbformat.write(notebook, tmp_path / "executed.ipynb")

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(str(one.get("text") or one.get("data")) for one in outputs)
    assert [text for text in NOTEBOOKS[name] if text not in shown] == []
    assert "data:image/svg+xml" in shown
    assert not re.search("(User|Runtime|Deprecation)Warning", shown)
