"""The user's `allowed`, a table or a function, as a log's action masks and its `Restriction`."""

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.reading.allowed_functions import by_function
from jaxoffpac.logs.reading.allowed_tables import by_table
from jaxoffpac.logs.reading.layout import Layout
from jaxoffpac.logs.reading.masks import masked, unrestricted
from jaxoffpac.logs.reading.table import Table


def restricted(log: Log, source: Table, layout: Layout) -> Log:
    """The log with its masks. Any column that they depend on becomes a feature."""
    if layout.allowed is None:
        stages = log.schema.stages
        return masked(log, [unrestricted(log)] * len(stages)) if stages else log
    if not log.schema.actions.texts:
        raise InputError("--allowed needs actions that are labels.")
    if callable(layout.allowed):
        return by_function(log, source, layout.allowed)
    return by_table(log, source, Table(layout.allowed, **layout.of_side_tables()).filled())
