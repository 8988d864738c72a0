"""Says what a run trains on: in two lines, and at length for --dry_run."""

import numpy as np
import tabulate

from tffrun.apps.training.federation import Federation
from tffrun.apps.training.sites.site_federation import SiteFederation
from tffrun.modeling.encoding import Encoding
from tffrun.records.records import listing

_MOST_CLIENTS, _MOST_COLUMNS = 20, 100


def summary(data: Federation) -> list[str]:
    return [
        _clients(data),
        f"Predicting {_target(data.encoding)}, from {_features(data.encoding)}.",
    ]


def plan(data: Federation) -> str:
    """Lists the clients with their splits, and the columns with what each becomes."""
    ids, encoding = data.train.ids[:_MOST_CLIENTS], data.encoding
    parts = {"Training": data.train, "Held out": data.held_out_by_client}
    sizes = {
        title: part.sizes
        or part.for_evaluation([*set(ids).intersection(part.ids)]).sizes
        for title, part in parts.items()
        if part.ids
    }
    clients = [
        [client, *(each.get(client, 0) for each in sizes.values())] for client in ids
    ]
    columns = [
        [name, str(c), _use(name, encoding)] for name, c in encoding.schema.items()
    ]
    if client := data.settings.client_column:
        columns.insert(0, [client, "text", "The client"])
    first, second = summary(data)
    return "\n\n".join(
        [
            first,
            *_sites(data),
            _table(clients, ["Client", *sizes], len(data.train.ids)),
            second,
            _table(
                columns[:_MOST_COLUMNS], ["Column", "Holds", "Becomes"], len(columns)
            ),
            "This was a dry run. Nothing was trained or written.",
        ]
    )


def _sites(data: Federation) -> list[str]:
    """A run whose sites do not agree has stopped before this."""
    if not isinstance(data, SiteFederation):
        return []
    rows = [
        [name, *(sum(part["sizes"].values()) for part in site.parts), site.least]
        for name, site in data.sites.items()
    ]
    header = ["Site", "Training", "Held out", "Fewest in a total"]
    excused = f", but for {listing(each)}" if (each := data.settings.may_differ) else ""
    return [
        _table(rows, header, len(rows)),
        f"No site seems to have another unit or spelling than the others{excused}.",
    ]


def _table(rows: list[list], header: list[str], count: int) -> str:
    text = tabulate.tabulate(rows, header, disable_numparse=[0])
    return text if count == len(rows) else f"{text}\nand {count - len(rows)} more"


def _clients(data: Federation) -> str:
    settings = data.settings
    clients = f"{len(data.train.ids)} clients ({settings.partition})"
    held_out = f"{sum((data.held_out.sizes or {}).values())} held out"
    if settings.eval_sample:
        held_out += f" in a sample of up to {settings.eval_sample} clients"
    if data.train.sizes is not None:
        return f"{sum(data.train.sizes.values())} records in {clients}, and {held_out}."
    surveyed = min(settings.survey_clients or 0, len(data.train.ids))
    return (
        f"{clients}, whose records are read as rounds need them, and {held_out}. The "
        f"encoding is fitted on a sample of {surveyed} clients."
    )


def _target(encoding: Encoding) -> str:
    target = encoding.target
    classes = target.classes or []
    if target.task == "next_token":
        return f"each next token, one of {len(classes)}"
    if target.task == "reconstruction":
        return "the model's own input"
    if target.heads:
        return f"{target.label!r}, by the model's own loss"
    if target.task == "tags":
        return f"{target.label!r}, any of the tags {listing(classes)}"
    if target.task == "regression":
        numbers = f"{target.outputs} numbers" if target.label_shape else "a number"
        return f"{target.label!r}, {numbers}"
    steps = " at each step" if target.label_shape else ""
    padding = f" where {target.padded_by!r} is not 0" if target.padded_by else ""
    return f"{target.label!r}, one of {listing(classes)}{steps}{padding}"


def _features(encoding: Encoding) -> str:
    kinds: dict[str, list[str]] = {"numbers": [], "categories": []}
    others = []
    for name in encoding.columns:
        if name in encoding.numbers or name in encoding.categories:
            kinds["numbers" if name in encoding.numbers else "categories"].append(name)
        elif name in encoding.arrays:
            others.append(f"{name!r} of shape {tuple(encoding.arrays[name].shape)}")
        else:
            use = _use(name, encoding)
            others.append(f"{name!r} as {use[0].lower()}{use[1:]}")
    listed = [f"the {kind} {listing(names)}" for kind, names in kinds.items() if names]
    return " and ".join(listed + others)


def _use(name: str, encoding: Encoding) -> str:
    target = encoding.target
    forms = {n: each.form for each in encoding.inputs.values() for n in each.columns}
    if name not in forms:
        if name in (target.label, *target.label_columns):
            return "The label"
        if name == encoding.weight:
            return "The record's weight"
        return (
            encoding.left_out.get(name, "Left out")
            .partition(". ")[0]
            .replace(f" column {name!r}, which", ": it")
        )
    if forms[name] == "text":
        return "Text, as it is"
    if text := encoding.texts.get(name):
        return f"Up to {text.length} {text.tokens} ({len(text.vocabulary)} ids)"
    if time := encoding.times.get(name):
        return f"Time ({', '.join(time.parts)})"
    if name in encoding.categories:
        return f"The categories {listing(encoding.categories[name], 5)}"
    if forms[name] == "raw":
        return "Its values, as they are"
    scale = encoding.numbers.get(name) or encoding.arrays[name].scale
    if np.ndim(scale.mean):
        return f"Its values, standardised by {np.size(scale.mean)} means and deviations"
    return f"Its values, minus {scale.mean:.6g} and divided by {scale.deviation:.6g}"
