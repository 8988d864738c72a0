"""Says in words what a digest is for, from the request and not from any claim."""

import contextlib
import json
import math
from collections.abc import Iterator

from tffrun import errors
from tffrun.records.private_statistics import Privacy
from tffrun.records.records import listing
from tffrun.records.selection import Selection
from tffrun.records.statistics import Question
from tffrun.transport import protocol_pb2 as pb


def of_question(asked: pb.Question) -> str:
    if not asked.selection:
        return "Tells the columns' names and types."
    with _readable():
        records = Selection.parse(asked.selection).in_words
        if not asked.question:
            return f"Tells how many each client has of {records}."
        question = Question(**json.loads(asked.question))
        wanted = {
            "the means and deviations of": question.summarised,
            "the common values of": question.counted,
            "the common tokens of": question.tokenized,
            "the highest id of": question.highest,
        }
        parts = "; ".join(f"{a} {listing(b, 100)}" for a, b in wanted.items() if b)
        verb = "Compares with the other sites'" if asked.pooled else "Tells"
        noise = ", with noise" if question.privacy else ""
        return f"{verb} {parts or 'nothing'}{noise}, in {records}."


def privacy_of(asked: pb.Question) -> Privacy | None:
    with _readable():
        privacy = asked.question and json.loads(asked.question).get("privacy")
        return Privacy(**privacy) if privacy else None


def of_shard(shard: pb.Shard) -> str:
    given = [*shard.shared, *(v for client in shard.clients for v in client.values)]
    texts = sorted({v.resident.selection for v in given if v.HasField("resident")})
    has_state = any(value.HasField("kept") for value in given)
    with _readable():
        selections = [Selection.parse(text) for text in texts if text]
        read = [each.in_words for each in selections]
        read += ["all records"] if "" in texts else []
        read += ["the clients' states"] if has_state else []
        returned = "totals" if shard.HasField("fold") else "no total"
        if sums := [name for each in selections for name in each.sums]:
            returned = f"the totals {listing(dict.fromkeys(sums))}"
        columns = "".join(f" {each.columns_in_words}" for each in selections[:1])
    numbers = sum(
        math.prod(v.tensor.shape) for v in shard.shared if v.HasField("tensor")
    )
    records = " and ".join(read) or "the driver's own data"
    return (
        f"Runs a graph on {records}. It is given {numbers:,} numbers, such as weights, "
        f"and returns {returned}.{columns}"
    )


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise errors.Malformed(
            f"A selection or a question cannot be read: {errors.describe(error)}"
        ) from None
