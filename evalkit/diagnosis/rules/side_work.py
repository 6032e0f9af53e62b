"""Work that gives no score: pictures, and what is paid only once."""

from collections.abc import Iterator

from evalkit.base.text import seconds, shortened
from evalkit.diagnosis.analysis import Analysis
from evalkit.diagnosis.causes import total
from evalkit.diagnosis.finding import Finding, NoFix, Tier, found, rule
from evalkit.diagnosis.ledger import LOOP_PHASES
from evalkit.diagnosis.options import named
from evalkit.diagnosis.places import Place


@rule("pictures")
def pictures(run: Analysis) -> Iterator[Finding]:
    samples = run.causes.pictures
    if not run.matters(spent := total(samples)):
        return
    culprit, (option, control) = run.culprits.of(samples), run.options.of(samples)
    drawer = run.causes.drawer(max(samples, key=lambda it: it.seconds))
    function = drawer.function.rpartition("<locals>.")[2]
    fix, advice = "", "Draw fewer of them, or only after the last epoch."
    if option and option.how == "switch" and run.causes.only_draws(option):
        fix = f"{option.name}={option.off}"
        advice = f"Turn them off while you train, with {fix}."
    elif option and option.how == "callback":
        advice = f"Leave {shortened(option.value, 60)} out, or have it draw fewer of them."
    elif option and option.how in ("period", "bound"):
        verb = "Raise" if option.how == "period" else "Lower"
        advice = f"{verb} {named(option)}, to draw fewer of them."
    yield found(
        spent,
        (
            f"Drawing and saving pictures takes {seconds(spent)}, as in {shortened(function, 60)}.",
            culprit.sentence(spent) if culprit else "",
            control,
        ),
        advice,
        at=culprit.line if culprit else None,
        fix=fix or NoFix.CHOICE,
        option=option,
        drawer=function,
    )


@rule("first-call")
def first_call(run: Analysis) -> Iterator[Finding]:
    once = {phase: run.causes.once(phase) for phase in run.ledger.seconds}
    if not run.matters(spent := sum(once.values())) or spent < 0.1:
        return
    phase, compiling = max(once, key=once.__getitem__), run.causes.compiling
    compiles = total(compiling) > spent / 2
    culprit = run.culprits.of(compiling) if compiles else None
    why = "to compile code" if compiles else "more than any later one"
    yield found(
        spent,
        (
            f"The first call in {shortened(phase, 40)} takes {seconds(spent)} {why}.",
            culprit.sentence(spent) if culprit else "",
        ),
        "That is paid once, so validate again in the same process to see what a pass costs.",
        "Keep the compiler's cache from one run to the next." if compiles else "",
        fix=NoFix.ONCE,
        during=Place(phase, batch=0 if phase in LOOP_PHASES and run.batch_size else None),
        at=culprit.line if culprit else run.line_of(phase),
        tier=Tier.OPEN,
        phase=phase,
        compiles=compiles,
    )
