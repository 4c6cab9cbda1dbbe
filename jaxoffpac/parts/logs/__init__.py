"""Logged decisions: reading them from tables and arrays, and collecting them."""

from jaxoffpac.parts.logs.layout import Layout
from jaxoffpac.parts.logs.log import Log
from jaxoffpac.parts.logs.reading import read_log

__all__ = ["Layout", "Log", "read_log"]
