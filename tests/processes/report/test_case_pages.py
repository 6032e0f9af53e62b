"""The pages of a result, a comparison and a ranking, in a real browser."""

import pytest
import torch
from contests import METRICS, contest
from torch.utils.data import DataLoader
from unit.report.test_page import HOSTILE

import evalkit
from evalkit.metrics import AUROC, Mean


def column(page, section, at):
    return page.locator(f"#{section} td:nth-child({at + 1})").all_text_contents()


def test_a_result_leads_with_its_scores_and_the_worst_of_all_cases_by_any_column(opened):
    values = torch.rand(5000, 2, generator=torch.Generator().manual_seed(0))
    values[4999, 0], values[4321, 1], values[7, 0] = 1200, -3, torch.nan
    metrics = {
        "error": Mean(lambda output, _: output[:, 0].nan_to_num(), higher_is_better=False),
        "overlap": Mean(lambda output, _: output[:, 1], higher_is_better=True),
    }
    loader = DataLoader([(it, f"{HOSTILE}{at}") for at, it in enumerate(values)], 500)
    result = evalkit.evaluate(
        torch.nn.Identity(), loader, metrics, ids=lambda it: it[1], intervals=True
    )
    page = opened(result, 390)
    tops = [page.locator(it).bounding_box()["y"] for it in ("#scores", "#cases", "#verdict")]
    assert tops == sorted(tops) and "95% interval" in page.inner_text("#scores")
    assert page.inner_text("#cases h2") == "5,000 cases, worst first by error"
    assert column(page, "cases", 0)[0] == f"{HOSTILE}4999" and len(column(page, "cases", 0)) == 2000
    page.get_by_role("button", name="overlap").click()
    assert column(page, "cases", 0)[0].endswith("4321")
    for wanted in (False, True):
        page.get_by_role("button", name="error").press("Enter")
        shown = list(map(float, column(page, "cases", 1)))
        assert shown == sorted(shown, reverse=wanted)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_the_worst_of_a_ranking_metric_are_in_the_most_pairs_that_are_out_of_order(opened):
    def scored(positive):
        scores = torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5, 0.9, positive])
        batch = scores, torch.tensor([0, 0, 0, 0, 0, 1, 1])
        return evalkit.evaluate(
            torch.nn.Identity(), [batch], {"a": AUROC()}, ids=lambda _: range(7)
        )

    assert column(opened(scored(0.15)), "cases", 0)[0] == "6"
    page = opened(scored(0.15).versus(scored(0.8)))
    assert (column(page, "broke", 0), column(page, "fixed", 0)) == (["6"], [])


def test_a_case_that_makes_the_score_nan_is_the_worst_and_has_broken(opened):
    def scored(*errors):
        metrics = {"error": Mean(lambda output, _: output, higher_is_better=False)}
        batch = (torch.tensor(errors),) * 2
        return evalkit.evaluate(torch.nn.Identity(), [batch], metrics, ids=lambda _: range(3))

    spoilt = scored(1.0, torch.nan, 2.0)
    assert column(opened(spoilt), "cases", 0) == ["1", "2", "0"]
    assert column(opened(spoilt.versus(scored(1.0, 1.0, 2.0))), "broke", 0) == ["1"]


def test_a_comparison_has_the_cases_that_broke_and_those_that_were_fixed(opened):
    models, plain = contest(300, noise=(0.2, 0.6))
    data = [(*it, at) for at, it in enumerate(plain.dataset)]
    options = {"truth": lambda it: it[1], "ids": lambda it: it[2]}
    old = evalkit.evaluate(models[0.2], DataLoader(data, 50), METRICS, **options)
    new = evalkit.evaluate(models[0.6], DataLoader(data[::-1], 50), METRICS, **options)
    was, now = (it.cases.set_index("id").accuracy.sort_index() for it in (old, new))
    page = opened(new.versus(old), 360)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator(".scrolls").first.evaluate("it => it.scrollWidth <= it.clientWidth")
    assert page.inner_text("#verdict") == new.versus(old).verdict
    for section, moved in (("broke", was > now), ("fixed", was < now)):
        page.locator(f"#{section} th").first.click()
        assert column(page, section, 0) == [str(it) for it in was.index[moved]] != []
        assert f": {moved.sum()} of 300 cases" in page.inner_text(f"#{section} h2")
    assert column(page, "fixed", 4) == column(page, "fixed", 5) != column(page, "fixed", 3)


@pytest.mark.parametrize("scripts", [True, False])
def test_a_ranking_has_its_verdict_its_funnels_and_the_winners_scores(opened, scripts):
    models, loader = contest(noise=(0.0, 0.1, 1.0))
    named = {f"{HOSTILE}{name}": it for name, it in models.items()}
    ranking = evalkit.best_of(named, loader, METRICS, monitor="c/f1", within=0.001)
    page = opened(ranking, 390, java_script_enabled=scripts)
    assert page.inner_text("#verdict") == ranking.verdict and "c/accuracy" in page.inner_text(
        "#scores"
    )
    bands = page.locator("#funnels svg").nth(1).locator("rect")
    assert bands.first.bounding_box()["width"] > bands.last.bounding_box()["width"]
    assert column(page, "table", 0) == list(named)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_each_page_replaces_only_its_own_kind(tmp_path):
    ranking = evalkit.best_of(*contest(100), METRICS, monitor="c/f1", intervals=True)
    ranking.to_html(tmp_path / "a.html")
    ranking.to_html(tmp_path / "a.html")
    with pytest.raises(evalkit.InputError, match="a ranking's page, not a comparison's page"):
        ranking.results[ranking.best].versus(ranking.results[ranking.best]).to_html(
            tmp_path / "a.html"
        )
