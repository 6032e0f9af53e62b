import json
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, eventually, python, script

from evalkit import Profile

SAVED = ROOT / "tests" / "fixtures" / "format-1.json"


def cli(*arguments, **options):
    return python("-m", "evalkit.profile", *arguments, **options)


def test_the_default_demo_end_to_end(tmp_path):
    done = cli("--json", "p.json", "--html", "p.html", "--trace", "t.json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert Profile.load(tmp_path / "p.json").verdict in done.stdout and "\x1b" not in done.stdout
    rows = {line[:16].strip(): line for line in done.stdout.splitlines()}
    assert all(
        " yes " in rows[name] for name in ("serial", "thread", "process", "built-in, serial")
    )
    assert " yes " in rows["gpu"] or "skipped" in rows["gpu"]
    assert "hausdorff" in (tmp_path / "p.html").read_text()
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_a_demo_on_ranks():
    done = cli("--demo", "digits", "--devices", "cpu,cpu")
    assert done.returncode == 0 and "rank 1" in done.stdout and " NO " not in done.stdout


def test_help_and_saved_profiles_need_no_torch():
    for arguments in (["--help"], ["--show", SAVED, SAVED], ["--diff", SAVED, SAVED]):
        done = python("-X", "importtime", "-m", "evalkit.profile", *arguments)
        assert done.returncode == 0 and done.stdout and " torch" not in done.stderr


@pytest.mark.parametrize("start", [["pkg/job.py"], ["-m", "pkg.job"]])
@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('why')", "raise KeyError('lost')"])
def test_a_script_runs_as_it_does_under_python(tmp_path, start, ending):
    (tmp_path / "pkg").mkdir()
    source = f"""
        import os, pickle, sys
        class Mine: pass
        print(sys.argv, sys.path[0], __name__, __file__, __package__, pickle.dumps(Mine()))
        os.chdir("pkg")
        {ending}
    """
    script(tmp_path / "pkg", source)
    arguments = [*start, "--json", "theirs", "-m", "x"]
    plain, ours = (
        python(*arguments, cwd=tmp_path),
        cli("--json", "p.json", *arguments, cwd=tmp_path),
    )
    assert ours.stdout.startswith(plain.stdout) and "Ledger" in ours.stdout
    assert ours.returncode == plain.returncode
    assert (
        ours.stderr.splitlines()[-3:] == plain.stderr.splitlines()[-3:]
        and "evalkit" not in ours.stderr
    )
    assert (tmp_path / "p.json").exists()


def test_torch_is_recognised_though_the_script_imports_it_first(tmp_path):
    source = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        from helper import decode
        def validate():
            for batch in torch.utils.data.DataLoader(torch.ones(3, 2)):
                decode(torch.nn.Linear(2, 2)(batch))
        validate()
        print("threads", torch.get_num_threads())
    """
    script(tmp_path, "def decode(output):\n    return output.argmax()", "helper.py")
    done = cli(
        "--lines",
        "validate",
        "--lines",
        "decode",
        "--json",
        "p.json",
        script(tmp_path, source),
        cwd=tmp_path,
    )
    profile = Profile.load(tmp_path / "p.json")
    assert "threads 1" in done.stdout and profile.seconds["imports"] > 0.1
    assert len(profile.spans().query("phase == 'predict' and source == 'recognised'")) == 3
    assert set(profile.lines().function) == {"validate", "decode"}


def test_ctrl_c_still_gives_the_report(tmp_path):
    source = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        open("started", "w").close()
        while True: time.sleep(0.01)
    """
    command = [sys.executable, "-m", "evalkit.profile", script(tmp_path, source)]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert eventually((tmp_path / "started").exists)
        process.send_signal(signal.SIGINT)
        assert b"until KeyboardInterrupt ended it" in process.communicate()[0]
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("error", "message"), [("MemoryError", "memory"), ("KeyError", "KeyError")]
)
def test_no_failure_of_a_diff_looks_like_a_regression(error, message):
    code = (
        f"import runpy, evalkit\ndef load(path): raise {error}\nevalkit.Profile.load = load\n"
        "runpy.run_module('evalkit.profile', run_name='__main__')"
    )
    done = python("-c", code, "--diff", SAVED, SAVED, "--threshold", "10")
    assert done.returncode == 2 and message in done.stderr


def test_a_threshold_fails_a_slower_run_and_markdown_says_so(tmp_path):
    slower = json.loads(SAVED.read_text())
    slower["run"]["wall"] *= 2
    for name in ("start", "end", "own"):
        slower["run"]["spans"][name] = [2 * it for it in slower["run"]["spans"][name]]
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    pair, options = [SAVED, tmp_path / "slower.json"], ["--threshold", "10%"]
    for sides, code, verdict in ((pair, 1, "**Failed. Validation is"), (pair[::-1], 0, "**Passed")):
        assert cli("--diff", *sides, *options, "--markdown", tmp_path / "pr.md").returncode == code
        assert verdict in (tmp_path / "pr.md").read_text()


def test_a_script_that_crashed_at_its_imports_fails_the_gate(tmp_path):
    cli("--json", tmp_path / "new.json", script(tmp_path, "import torhc"))
    done = cli("--diff", SAVED, tmp_path / "new.json")
    assert done.returncode == 1 and "ended with ModuleNotFoundError" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--demo", "brain"], "invalid choice"),
        (["absent.py"], "no script absent.py"),
        (["-m", "absent"], "no module absent"),
        (["--show", "job.py"], "not an evalkit profile"),
        (["--show", "absent.json"], "Cannot read absent.json"),
        (["--json", "no/folder.json", "job.py"], "folder is missing"),
        (["--json", "job.py", "job.py"], "would overwrite"),
        (["--lines", "absent", "job.py"], "no function 'absent'"),
        (["--demo", "mri", "job.py"], "do not go together"),
        (["--demo", "tagger", "--train", "job.py", "--dev", "job.py"], "job.py, line 1"),
        (["--devices", "cuda:99"], "This machine has: cpu"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(tmp_path, arguments, message):
    script(tmp_path, "print('ran')")
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


def test_the_core_needs_no_extra_and_says_which_one_is_missing(tmp_path):
    source = """
        import sys, runpy
        extras = ["pandas", "matplotlib", "IPython", "line_profiler", "nibabel"]
        sys.modules.update(dict.fromkeys(extras))
        import torch, evalkit
        batches = [(torch.ones(1), torch.ones(1))]
        result = evalkit.evaluate(abs, batches, {"m": evalkit.metrics.Mean(max)}, strategy="thread")
        print(result, result.profile.to_html("p.html"))
        try:
            result.profile.summary()
        except evalkit.UnavailableError as error:
            print(error)
        runpy.run_module("evalkit.profile", run_name="__main__")
    """
    done = python(script(tmp_path, source), cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path))
    assert "m=1 (1 sample in 1 batch)" in done.stdout and '".[notebooks]"' in done.stdout
    assert done.returncode == 2 and done.stderr.endswith('pip install ".[demo]"\n')
