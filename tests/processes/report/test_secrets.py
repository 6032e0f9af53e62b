"""Secrets are planted wherever a profile looks, and searched for in all that it writes."""

import json

import nbformat
from helpers import python, script
from nbclient import NotebookClient
from unit.report.test_secrets import ARGUMENTS, Secrets

from evalkit import Profile

JOB = '''
import threading, time, torch, evalkit
def slow(*_, **__):
    time.sleep(0.06)  # §
class Data(torch.utils.data.Dataset):
    def __len__(self): return 3
    def __getitem__(self, at):
        slow("§", {"key": b"§"})
        return torch.ones(2)
def helper():
    with evalkit.timed.phase("get https://h.invalid/?sig=§"): pass
def validate(token="§"):
    """§
    §=1
    """
    model = torch.nn.Linear(2, 2)
    for batch in torch.utils.data.DataLoader(Data(), num_workers=1):
        model(batch), slow(f"§{token!r}§", r'§\\'§', ¶, 0x¶)  # §
        with open(NAME) as file: slow(file)
        text = f"""§
        §={slow()}
        call(§) '{slow()}' §
        §""" + str(slow("§"))
        slow("§\\
        §(1)", slow())
    (thread := threading.Thread(target=helper, name="§")).start(), thread.join()
open(NAME := "§.txt", "w").close()
'''


def test_no_output_of_a_script_has_a_secret(tmp_path):
    secrets = Secrets(0)
    (home := tmp_path / secrets.plant("§")).mkdir()
    ending = """
        with evalkit.profiling(lines=[Data]) as inner:
            result = evalkit.evaluate(lambda x: slow("§") or x, [(torch.ones(1),) * 2] * 3, {})
        result.save("result.json"), result.to_html("result.html")
        open("views.html", "w").write(result._repr_html_() + inner._repr_html_())
        validate()
        raise KeyError("§")
    """.replace("\n        ", "\n").replace("{})", '{"m": evalkit.metrics.Mean(max)})')
    job = script(home, secrets.plant(JOB + ending))
    outputs = ["--json", home / "p.json", "--html", "p.html", "--trace", "trace.json"]
    done = python(
        *("-X", secrets.plant("§"), "-m", "evalkit.profile", "--lines", "validate", *outputs, job),
        *(*map(secrets.plant, ARGUMENTS), "--lr", "1e-3"),
        cwd=home,
        HOME=str(home),
        HF_TOKEN=secrets.plant("§"),
    )
    assert done.stderr.splitlines()[-1].startswith("KeyError") and secrets.found_in(done.stdout)
    written = [*home.glob("*.json"), *home.glob("*.html")]
    assert len(written) == 6
    for path in written:
        assert not secrets.found_in(path.read_text()) and str(tmp_path) not in path.read_text()
    saved = Profile.load(home / "p.json")
    assert "with open(NAME) as file: slow(file)" in set(saved.hotspots().source)
    assert '        text = "..."' in set(saved.lines().source)
    assert any(it.kind == "file" for it in saved._record.repeats)
    saved.save(home / "again.json")
    assert (home / "again.json").read_text() == (home / "p.json").read_text()


def test_no_output_of_a_notebook_has_a_secret(tmp_path):
    secrets = Secrets(1)
    cells = [
        secrets.plant(JOB) + "%load_ext evalkit",
        "%%evalkit it --lines validate\nvalidate()",
        "print(it, it.findings, it.hotspots().to_string())\nit.lines()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = json.dumps([cell.outputs for cell in notebook.cells])
    assert "with open(NAME) as file" in outputs and not secrets.found_in(outputs)
