"""Places as people write them: in decimal degrees, or with a hemisphere, minutes and seconds."""

import re

from alma_lightning.files.cells import fold

LIMITS = {"latitude": 90, "longitude": 180}
_NAMES = {"latitude": r"lat(itude)?", "longitude": r"lon(g|gitude)?|lng"}
_HEMISPHERES = {"latitude": "NS", "longitude": "EW"}
_NUMBER = r"\d{1,3}(?:[.,]\d+)?"
_ANGLE = re.compile(
    rf"(?P<before>[NSEW]|[-+])? ?(?P<degrees>{_NUMBER})"
    rf"(?:(?: ?[°º:] ?| )(?P<minutes>{_NUMBER})(?:(?: ?['\u2032\u2019:] ?| )(?P<seconds>{_NUMBER}))?)?"
    r" ?[°º'\"\u2032\u2033\u2019\u201d]{0,2} ?(?P<after>[NSEW])?"
)
_LATITUDE, _LONGITUDE = (rf"(?P<{axis}>[-+]?\d+(\.\d+)?)" for axis in LIMITS)
_POINTS = [  # a whole place in one cell. A bare 48,09 is a number with a decimal comma
    re.compile(rf"(?![-+]?\d+,\d+$)[(\[]? ?{_LATITUDE}( ?[,;] ?| ){_LONGITUDE} ?[)\]]?"),
    re.compile(rf"(?i)point ?\({_LONGITUDE} {_LATITUDE}\)"),
    re.compile(r"(?i)(?P<latitude>\d[^NS]{0,30}[NS])[,; ]*(?P<longitude>\d[^EW]{0,30}[EW])"),
    re.compile(r"(?i)(?P<latitude>[NS][^EW]{1,30}?)[,; ]*(?P<longitude>[EW].{1,30})"),
]


def axis_of(column: str) -> str | None:
    words = re.findall(r"[a-z]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)))
    return next((axis for axis, name in _NAMES.items() if any(re.fullmatch(name, word) for word in words)), None)


def degrees_in(cell: str, axis: str) -> float | None:
    """None unless it is an angle on this axis, such as 48.0954 N or 48° 5' 43"."""
    if not (found := _ANGLE.fullmatch(cell.upper().replace("\u2212", "-"))):
        return None
    parts = [float(part.replace(",", ".")) for part in found.group("degrees", "minutes", "seconds") if part]
    side = (found["before"] or "") + (found["after"] or "")
    degrees = sum(part / 60**place for place, part in enumerate(parts))
    is_sound = all(part.is_integer() for part in parts[:-1]) and all(part < 60 for part in parts[1:])
    if not is_sound or side not in ("", "+", "-", *_HEMISPHERES[axis]) or degrees > LIMITS[axis]:
        return None
    return -degrees if side in ("-", "S", "W") else degrees


def point_in(cell: str) -> tuple[float, float] | None:
    """The latitude and the longitude."""
    if not (found := next(filter(None, (form.fullmatch(cell) for form in _POINTS)), None)):
        return None
    latitude, longitude = (degrees_in(found[axis], axis) for axis in LIMITS)
    return None if latitude is None or longitude is None else (latitude, longitude)
