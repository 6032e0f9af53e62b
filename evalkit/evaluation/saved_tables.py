"""pandas' tables and values as dicts of simpler things, and back."""

import re
from typing import Any

from evalkit.base.checks import require

# Any other column comes back with the dtype `object`. A dtype such as "U999999999" in a file could
# ask for any amount of memory.
_DTYPES = re.compile(
    r"bool|boolean|str|string|(?i:u?int|float|complex)\d+"
    r"|(datetime64|timedelta64|period|interval)\[.*\]"
)


def taken_apart(value: Any) -> dict[str, Any] | None:
    """None if `value` is not from pandas."""
    import pandas as pd

    match value:
        case pd.DataFrame():
            data = [column.array for _, column in value.items()]
            return {
                "data": data,
                "index": value.index,
                "columns": value.columns,
                "attrs": value.attrs,
            }
        case pd.Series():
            return {
                "data": value.array,
                "index": value.index,
                "name": value.name,
                "attrs": value.attrs,
            }
        case pd.MultiIndex():
            return {"levels": [value.get_level_values(at) for at in range(value.nlevels)]}
        case pd.Index():
            frequency = value.freqstr if isinstance(value, pd.DatetimeIndex) else None
            return {"labels": value.array, "name": value.name, "frequency": frequency}
        case pd.Categorical():
            return {"codes": value.codes, "categories": value.categories, "ordered": value.ordered}
        case pd.api.extensions.ExtensionArray():
            return {"dtype": str(value.dtype), "values": list(value.tolist())}
        case pd.Timestamp():
            return {"timestamp": value.isoformat()}
        case pd.Timedelta():
            return {"timedelta": value.to_timedelta64()}
        case pd.Period():
            return {"period": value.ordinal, "frequency": value.freqstr}
        case pd.Interval():
            return {"left": value.left, "right": value.right, "closed": value.closed}
    return {"missing": str(value)} if value is pd.NA or value is pd.NaT else None


def put_together(parts: dict[str, Any]) -> Any:
    pd = require("pandas")
    match parts:
        case {"data": list(data), "index": index, "columns": columns, "attrs": dict(attrs)}:
            if any(len(column) != len(index) for column in data):
                raise ValueError("the columns of a table do not match")
            by_position = {at: pd.Series(it, dtype=it.dtype) for at, it in enumerate(data)}
            table = pd.DataFrame(by_position, index=range(len(index)))
            table.index, table.columns, table.attrs = index, columns, attrs
            return table
        case {"data": data, "index": index, "name": name, "attrs": dict(attrs)}:
            series = pd.Series(data, index, data.dtype, name)
            series.attrs = attrs
            return series
        case {"levels": list(levels)}:
            return pd.MultiIndex.from_arrays(levels)
        case {"labels": labels, "name": name, "frequency": None}:
            return pd.Index(labels, labels.dtype, name=name, tupleize_cols=False)
        case {"labels": labels, "name": name, "frequency": str(frequency)}:
            return pd.DatetimeIndex(labels, frequency, name=name)
        case {"codes": list(codes), "categories": categories, "ordered": bool(ordered)}:
            return pd.Categorical.from_codes(codes, categories, ordered)
        case {"dtype": str(dtype), "values": list(values)}:
            return pd.Series(values, dtype=dtype if _DTYPES.fullmatch(dtype) else object).array
        case {"timestamp": str(text)}:
            return pd.Timestamp(text)
        case {"timedelta": length}:
            return pd.Timedelta(length)
        case {"period": int(ordinal), "frequency": str(frequency)}:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case {"left": left, "right": right, "closed": closed}:
            return pd.Interval(left, right, closed)
        case {"missing": name}:
            return pd.NaT if name == "NaT" else pd.NA
    raise ValueError("it holds a table that this evalkit cannot read")
