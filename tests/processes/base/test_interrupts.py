import os

import pytest
from helpers import ROOT, python
from unit.base.test_interrupts import press

from evalkit.base.system.interrupts import uninterrupted


def test_ctrl_c_anywhere_leaves_nothing_behind():
    done = python(ROOT / "tests" / "interrupts.py")
    assert done.returncode == 0 and done.stdout.count("places") == 8, done.stderr
    assert " 0 places" not in done.stdout


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_inherit_a_shut_gate(seen):
    with uninterrupted():
        press()
        if (pid := os.fork()) == 0:
            press()
            os._exit(len(seen))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
