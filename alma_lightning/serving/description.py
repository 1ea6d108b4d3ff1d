"""What a program or the page needs to know of the model."""

from typing import Any

from alma_lightning.files.log import Cells
from alma_lightning.files.orders import ORDERED
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.report import words
from alma_lightning.serving.requests import MOST_BYTES, MOST_CASES
from alma_lightning.serving.service import Service

_MOST_IN_AN_EXAMPLE = 30  # columns


def describe(service: Service) -> dict[str, Any]:
    model, layout, modalities = service.model, service.model.layout, []
    for encoder in model.encoders:
        settings = {key: getattr(encoder.modality, key) for key in ("name", "kind", "cost", "fees", "given", "columns")}
        modalities.append(settings | {"holds": encoder.describe_columns(), "usual": encoder.usual_values()})
    roles = {"id": service.columns.id, "label": service.columns.label, "group": layout.group, "date": layout.date}
    roles |= {"strata": layout.strata, "ordered": ORDERED if layout.within_orders else None}
    return {
        "model": model.fingerprint,
        "promise": words.guarantee(untested_metrics(model)),
        "guarantee": model.terms.guarantee,
        "alpha": model.terms.class_alphas or model.terms.alpha,
        "order": model.order,
        "classes": model.classes,
        "takes_new_classes": service.takes_new_classes,
        "audit": model.terms.audit,
        "modalities": modalities,
        "columns": roles,
        "strata": model.calibrated.strata,
        "limits": {"bytes": MOST_BYTES, "cases": MOST_CASES},
    }


def example_case(description: dict[str, Any]) -> Cells:
    """One that the model takes. Where no usual value is known, the result is pending."""
    roles, cells = description["columns"], Cells()
    for modality in description["modalities"]:
        for name in modality["columns"][: max(_MOST_IN_AN_EXAMPLE - len(cells), 0)]:
            usual, is_share = modality["usual"].get(name, {}), modality["holds"][name].endswith("%")
            middle = [float(f"{sum(usual['range']) / 2:.3g}")] if "range" in usual else []
            cells[name] = next(iter(middle or usual.get("choices") or usual.get("suggestions", [])), "pending")
            cells[name] = f"{middle[0]}%" if middle and is_share else cells[name]
    if roles["ordered"]:
        cells[ORDERED] = "|".join(modality["name"] for modality in description["modalities"])
    return {roles["id"]: "7"} | ({roles["strata"]: description["strata"][0]} if roles["strata"] else {}) | cells
