"""A finding. A rule gets an `Analysis`.

Give `found` the seconds to win, what was seen, and one sentence of advice. `fix` is code to
paste, or the reason why there is none. Other keywords become its `evidence`.
List the new kind in docs/findings.md.
"""

from evalkit.diagnosis.finding import NoFix, found, rule


@rule("slow-decode")
def slow_decode(run):
    if run.matters(spent := run.ledger.time("decode")):
        seen = f"Decoding takes {spent:.1f} s."
        yield found(
            spent, seen, "Decode a batch at a time.", fix=NoFix.EDIT, at=run.line_of("decode")
        )
