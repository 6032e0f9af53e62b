"""A finding. A rule gets an `Analysis`.

Give `found` the seconds to win, what was seen, and one sentence of advice. Other keywords become
its `evidence`. List the new kind in docs/findings.md.
"""

from evalkit.diagnosis.finding import found, rule


@rule("slow-decode")
def slow_decode(run):
    if run.matters(spent := run.ledger.time("decode")):
        seen = f"Decoding takes {spent:.1f} s."
        yield found(spent, seen, "Decode a batch at a time.", at=run.line_of("decode"))
