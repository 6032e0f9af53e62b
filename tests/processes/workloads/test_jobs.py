import evalkit
from evalkit.workers.threads import one_torch_thread
from evalkit.workloads import tagger


def test_the_tagger_is_diagnosed_unedited_and_its_forms_agree():
    job = tagger.load().sized(train=1500, dev=512)
    with one_torch_thread():  # beside a busy core, two threads make the model the slowest part
        with evalkit.profiling() as profile:
            slow = tagger.validate(job)
        with evalkit.profiling() as fixed:
            assert tagger.validate_fixed(job) == slow
    assert len(slow) == 1 + 11 and slow["UPOS"]["known"] > slow["UPOS"]["unknown"] > 0.4
    assert profile.hotspots().source[0].startswith("scorers[task] = Scorer(")
    faults = {"repeated-read", "double-forward"}
    assert faults <= {it.kind for it in profile.findings}
    assert not faults & {it.kind for it in fixed.findings}
    assert job.workload().run(strategy="process").metrics["UPOS"] == slow["UPOS"]
