"""ALMA's plans beside a reflex rule, forward selection and the best fixed panel, on real data.

The search was tuned on seeds from 100. The biopsies and NHANES had no part in that.
"""

from functools import partial

from alma_lightning.cases import Split
from alma_lightning.policy import Prices
from benchmarks import data
from benchmarks.common import by_run, fit_as_given, fitted, means, on_test
from benchmarks.peers import forward_cascade, reflex_rule

# Each one's source, and the alphas of the sick and of the well.
CLINICS = {
    "appendicitis": (data.imaged_children, {"appendicitis": 0.05, "no appendicitis": 0.2}),
    "liver": (partial(data.liver, calibration="auto"), {"sick": 0.1, "well": 0.05}),
    "diabetes": (data.diabetes, {"diabetes": 0.05, "no": 0.01}),
    "biopsies": (data.cancer, {"malignant": 0.03, "benign": 0.05}),
    "NHANES": (partial(data.nhanes, complete=True), {"1": 0.1, "0": 0.2}),
}
# Prices of an error at which the plans buy about as many features as published figures do.
SINGLE_FEATURES = {"spam": (data.spam, (70, 2500)), "digits": (data.digits, (18, 800))}
PRICED = {
    "thyroid": (data.thyroid_ill, 500, 5000),
    "thyroid as ordered": (data.thyroid_orders, 500, 5000),
    "heart": (data.heart, 500, 5000),
    "NHANES": (data.nhanes, 200, 2000),
}


def rows_of(store):
    """Those that ALMA has used, and its test rows."""
    is_test = store.cases.split == Split.TEST
    return (~is_test & (store.labels >= 0)).nonzero()[:, 0].numpy(), store.held_out(Split.TEST).numpy()


def clinic_settings(name):
    source, alphas = CLINICS[name]
    source = source(test=0.25)
    return source, {"alpha": alphas, "min_probability": 0, "abstention_cost": 2 * Prices(source.modalities).full}


def figures(costs, referred, missed, sick):
    spent = {"cost": costs.mean(), "referred": referred.mean(), "with referrals at 2": (costs + 2 * referred).mean()}
    return spent | {"sick missed": missed[sick].mean(), "well missed": missed[~sick].mean()}


def of_alma(name, cascade, store):
    end, labels = on_test(cascade, store)
    sick = labels.numpy() == cascade.fitted.classes.index(next(iter(CLINICS[name][1])))
    return figures(end.cost.numpy() / cascade.fitted.prices.full, ~end.answered.numpy(), ~end.covered.numpy(), sick)


def of_the_reflex_rule(name, store):
    (known, new), cases, alphas = rows_of(store), store.cases, CLINICS[name][1]
    sick, full = store.labels.numpy() == cases.classes.index(next(iter(alphas))), Prices(cases.modalities).full
    frame, lowered = cases.table.infer_objects(), [5 / 6 * alpha for alpha in alphas.values()]
    calls, costs = reflex_rule(frame.iloc[known], sick[known], frame.iloc[new], cases.modalities, lowered, 2 * full)
    return figures(costs / full, calls < 0, (calls >= 0) & (calls != sick[new]), sick[new])


def reflex_rules(seeds):
    rows = []
    for name in CLINICS:
        found = []
        for seed in seeds:
            source, settings = clinic_settings(name)
            cascade, store = fitted(source, seed, **settings)
            ours, theirs = of_alma(name, cascade, store), of_the_reflex_rule(name, store)
            difference = {title: ours[title] - theirs[title] for title in ("cost", "with referrals at 2")}
            found.append({"ALMA": ours, "reflex rule": theirs, "difference": difference})
        title = f"{name}; {', '.join(map(str, CLINICS[name][1].values()))}"
        rows += [{"data; alpha for the sick and the well": title} | row for row in by_run("plan", found)]
    return rows


def priced(classes, price):
    return {"guarantee": "none", "error_costs": dict.fromkeys(classes, price)}


def forward_curve(store):
    (known, new), labels = rows_of(store), store.labels.numpy()
    features = store.cases.table[[modality.columns[0] for modality in store.cases.modalities]].to_numpy(float)
    return forward_cascade(features[known], labels[known], features[new], labels[new])


def single_features(seeds):
    rows = []
    for name, (make, prices) in SINGLE_FEATURES.items():
        classes, found = make().read_cases().classes, []
        for seed in seeds:
            cascade, store = fitted(make(), seed, **priced(classes, prices[0]))
            ends = on_test(cascade, store)[0], on_test(cascade, store, **priced(classes, prices[1]))[0]
            peer = forward_curve(store)
            found.append({})
            for price, end in zip(prices, ends, strict=True):
                features, right = end.cost.mean().item(), 100 * end.covered.double().mean().item()
                theirs = 100 * peer(features)
                found[-1][price] = {
                    "features": features,
                    "% right": right,
                    "forward selection": theirs,
                    "difference": right - theirs,
                }
        rows += [{"data": name} | row for row in by_run("an error costs", found, 1)]
    return rows


def total(cascade, store, **changes):
    """Tests plus errors, of which a referral counts as one."""
    end, labels = on_test(cascade, store, **changes)
    return (end.cost + cascade.fitted.terms.error_prices[labels] * (end.wrong | ~end.answered)).mean().item()


def priced_errors(seeds):
    rows = []
    for name, (make, false_alarm, miss) in PRICED.items():
        found, by_orders = [], name == "thyroid as ordered"
        settings = {"guarantee": "none", "error_costs": {0: false_alarm, 1: miss}, "within_orders": by_orders}
        for seed in seeds:
            cascade, store = fit_as_given(make(calibration=0, test=0.25), seed, **settings)
            ours, panel = cascade.results.savings.cascade.total, cascade.results.savings.ranked()[0].total
            chart = total(*fitted(make(calibration=0, test=0.25), seed, order="flowchart", **settings))
            found.append({"ALMA": ours, "best fixed panel": panel, "difference": ours - panel, "a flowchart": chart})
            found[-1]["`max_requests: 2`"] = total(cascade, store, max_requests=2)
        rows.append({"data": name, "a false alarm, a miss": f"{false_alarm:,} and {miss:,}"} | means(found, 1))
    return rows
